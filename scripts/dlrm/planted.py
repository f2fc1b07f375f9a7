"""Made-up clicks with a signal to find."""

from collections.abc import Iterator

import numpy as np
from training.rows import Rows, take

from dlrm.columns import COUNTS
from dlrm.hashing import mix
from dlrm.sizes import MLPERF

_BLOCK = 8192
_MATTERING = [2, 5, 7, 8, 12, 15, 18, 24]  # the categories that move the odds


def read(samples: int, seed: int) -> Iterator[Rows]:
    """Samples in the form of `click_log.read`. More of them only add to the end."""
    for start in range(0, samples, _BLOCK):
        yield take(_block(np.random.default_rng([seed, start])), slice(samples - start))


def _block(random: np.random.Generator) -> Rows:
    """Categories follow a power law. The odds depend on eight of them, on one pair, and on two counts."""
    sizes = np.array(MLPERF.rows)
    categories = ((sizes + 1.0) ** random.random((_BLOCK, len(sizes))) - 1).astype(np.int64)
    counts = np.floor(np.exp(random.normal(1.5, 1.2, (_BLOCK, COUNTS))))
    effects = mix(categories * len(sizes) + np.arange(len(sizes))) / 2.0**63 - 1  # fixed, uniform in [-1, 1]
    logits = (
        0.7 * effects[:, _MATTERING].sum(axis=1)
        + 1.5 * effects[:, 16] * effects[:, 25]
        + 0.4 * (np.log1p(counts[:, 0]) - np.log1p(counts[:, 1]))
        - 1.0
    )
    clicked = random.logistic(size=_BLOCK) < logits
    return {"label": clicked.astype(np.float32), "counts": counts.astype(np.float32), "categories": categories}
