"""The area under the ROC curve, in constant memory."""

from collections.abc import Iterable

import numpy as np
from training.errors import UserError

_LIMIT = 16.0
_BINS = 1 << 20


def auc(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """The AUC of pairs of labels and logits. Logits in one bin, 3e-5 wide, or both beyond 16, count as tied."""
    histogram = np.zeros((2, _BINS + 1))
    for labels, logits in batches:
        bins = (logits.astype(np.float64).clip(-_LIMIT, _LIMIT) + _LIMIT) * (_BINS / (2 * _LIMIT))
        np.add.at(histogram, (labels.astype(np.intp), bins.astype(np.intp)), 1)
    others, clicks = histogram
    if not (clicks.any() and others.any()):
        raise UserError(
            f"AUC needs test rows of both labels, but there are {clicks.sum():.0f} with a click and "
            f"{others.sum():.0f} without. Use more data."
        )
    return float((clicks * (others.cumsum() - others / 2)).sum() / (clicks.sum() * others.sum()))
