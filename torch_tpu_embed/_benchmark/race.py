"""Times two contenders that take turns, so that a busy machine slows both."""

import statistics
from collections.abc import Sequence

import numpy as np
import torch

from torch_tpu_embed._benchmark.contenders import Contender
from torch_tpu_embed._benchmark.workloads import Workload

WARM_UP = 3
STOCK_STEPS = 3  # A step of stock torch can take seconds.

Figures = tuple[float, float]


def race(first: Contender, second: Contender, workload: Workload, steps: int) -> Figures:
    """`take_turns` on one workload, after a check that both reach the same weights."""
    rng = np.random.default_rng(2**31)
    repeated, other = workload.draw(rng), workload.draw(rng)
    for batch in (repeated, other, repeated):
        ours, theirs = ([out.detach().cpu() for out in one.step(one.arrange(batch))] for one in (first, second))
    if ours and not ours[0].any():
        raise RuntimeError("The weights did not move.")
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    return take_turns((first, second), (workload, workload), steps)


def take_turns(contenders: Sequence[Contender], workloads: Sequence[Workload], steps: int) -> Figures:
    """The median milliseconds of each, on new ids in every step."""
    times: tuple[list[float], list[float]] = ([], [])
    for step in range(WARM_UP + steps):
        for contender, workload, record in zip(contenders, workloads, times):
            record.append(contender.time(contender.arrange(workload.draw(np.random.default_rng(step)))))
    first, second = (1e3 * statistics.median(record[WARM_UP:]) for record in times)
    return first, second
