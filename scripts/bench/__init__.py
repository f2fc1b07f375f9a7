"""The workloads, contenders and measurements behind `benchmark.py`."""
