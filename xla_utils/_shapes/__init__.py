"""Operators whose result size depends on data, run at static shapes."""
