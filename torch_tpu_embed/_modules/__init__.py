"""The `nn.Module`s and `convert`. They read their input, and leave the work to `_tables`."""
