"""ATen operators on XLA with eager PyTorch's results, for exports and for `shape_checked`."""
