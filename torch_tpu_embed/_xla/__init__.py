"""Everything for torch-xla, which is imported on first use."""
