"""The CPU's scratch memory, in which terms of like size gather before they reach the tally."""

from hpccoll_kernels.exact.tally import SPAN_BITS

# A sum has a bin for each sign and exponent. Neighbouring elements use different tables, because
# adding to a bin has to wait for the last addition to it.
TABLES = 4
TABLE_PADDING_WORDS = 72  # addresses a multiple of 4 KiB apart would be mistaken for each other
TABLE_WORDS = 2**12 + TABLE_PADDING_WORDS
SCRATCH_WORDS = TABLES * TABLE_WORDS

# A dot product has an int128 for every eight positions. Two mantissas of 53 bits, shifted by up to
# 7, leave room for 2**14 terms.
POSITION_SHIFT = 3
PRODUCT_BINS = (2 * SPAN_BITS >> POSITION_SHIFT) + 1
WIDEST_MANTISSA_BITS = 53
TERMS_PER_BIN = 2**14
