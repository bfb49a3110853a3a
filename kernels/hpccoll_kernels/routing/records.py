"""The records in which the planners say where rows come from."""

import numpy as np

# A NumPy array's data pointer follows the header of every Python object. That is part of NumPy's
# ABI, and reading it there is several times as fast as asking for it.
DATA_OFFSET = object.__basicsize__

# A token's choice of an expert, as told to the rank that serves it. `row` counts the rows that the
# sender has for that rank, or is the token's own number if the sender serves it itself.
CHOICE = np.dtype([("row", np.int64), ("expert", np.int64), ("weight", np.float64)])

# A row of one of several arrays, and its weight in a sum.
TERM = np.dtype([("array", np.int64), ("row", np.int64), ("weight", np.float64)])
WIRE = 0  # the array of rows that came from other ranks
FIRST_LOCAL = 1  # then come this rank's own: its tokens, or one array for each of its experts

# The columns of a manifest, which has a row for each rank. The last two are the sender's notes,
# which the planners do not read.
MANIFEST_COLUMNS = 4
ROWS, CHOICES = 0, 1

# Where the next row and choice for a rank go, where its rows began, and the last token it got.
CURSOR = np.dtype([(name, np.int64) for name in ("row", "choice", "first_row", "last_token")])

DROPPED = -1  # in place of an expert's id
ALL_VALID = -1  # in place of the position of an id that is out of range
