"""How ids, rows and gradients reach other shards. The exchange over an SPMD mesh is in `_xla/mesh.py`."""
