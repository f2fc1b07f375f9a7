"""Assigning the nodes of a graph to cores, and running the graph across them."""
