"""A table apart from any module: its storage, its lookups under autograd, its step and its copies."""
