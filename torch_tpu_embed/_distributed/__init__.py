"""The exchange between shards, over an SPMD mesh or a `torch.distributed` group."""
