"""Made-up clicks with a signal to find."""

import functools
from collections.abc import Iterator

import numpy as np
from training.ranks import ALONE, Ranks
from training.rows import Rows, take

from dlrm.columns import COUNTS
from dlrm.hashing import mix

_BLOCK = 8192
# How many values each category has. Checkpoints hold a digest of the samples, so these never change.
_VOCABULARIES = (
    *(40_000_000, 39_060_192, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282, 10),
    *(2_209, 11_938, 155, 4, 976, 14, 39_979_771, 25_641_295, 39_664_984, 585_935, 12_972, 108, 36),
)
_MATTERING = [2, 5, 7, 8, 12, 15, 18, 24]  # the categories that move the odds


def read(samples: int, seed: int, ranks: Ranks = ALONE) -> Iterator[Rows]:
    """Samples in the form of `click_log.read`. More of them only add to the end."""
    return ranks.read(functools.partial(_block, seed, start, samples) for start in range(0, samples, _BLOCK))


def _block(seed: int, start: int, samples: int) -> Rows:
    """Categories follow a power law. The odds depend on eight of them, on one pair, and on two counts."""
    random, sizes = np.random.default_rng([seed, start]), np.array(_VOCABULARIES)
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
    rows = {"label": clicked.astype(np.float32), "counts": counts.astype(np.float32), "categories": categories}
    return take(rows, slice(samples - start))
