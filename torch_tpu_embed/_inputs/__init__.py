"""The host half of a lookup: user input, to validated bags, to a `Batch`. NumPy only."""
