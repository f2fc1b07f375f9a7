"""The `benchmark` command, and the workloads and contenders that it shares with `scripts/benchmark.py`."""
