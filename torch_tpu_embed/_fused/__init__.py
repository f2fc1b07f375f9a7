"""The kernels of CPU tables that have a rule: compiled loops that pass over each row once.

`loops`, `rule` and `vectors` import Numba, so the others import them on first use.
"""
