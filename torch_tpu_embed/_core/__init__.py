"""Stacks, their gradients and their tables, on any device. Nothing here knows of modules or Parameters."""
