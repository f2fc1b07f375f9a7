"""A hash that is the same in every process and release."""

import numpy as np


def mix(values: np.ndarray) -> np.ndarray:
    """64 well-mixed bits for each integer, by the finalizer of SplitMix64."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
