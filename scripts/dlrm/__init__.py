"""DLRM-DCNv2, and the clicks that it learns from."""
