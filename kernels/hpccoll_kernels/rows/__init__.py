"""Kernels that permute, weigh and sum rows: `rows.cpu` and `rows.cuda` give the same bits.

Every array is passed as a raw address. Rows are named by tables of int64 addresses, so that one
call can read from several arrays. A row needs no more alignment than its elements do, and a target
must not overlap anything that the call reads.
"""
