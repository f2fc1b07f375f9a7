"""Exporting a pruned graph as a StableHLO program that can be stored and served."""
