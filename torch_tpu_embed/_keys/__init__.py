"""What turns a 64-bit key into a row, on the host: hashes, and one shard of a vocabulary.

`distinct`, `draw`, `index`, `shard` and `waiting` import Numba, so their users import them when first needed.
"""
