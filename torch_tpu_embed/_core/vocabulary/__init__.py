"""A vocabulary across its shards: which key has which row, what a lookup changes, and how it is saved.

A *row* here is a number in `[0, vocabulary_size)`, as an id is in a table without keys. Row `r` is *local row*
`r // shards` of shard `r % shards`.
"""
