"""Cutting a graph down to what lies between its feeds and its fetches."""
