"""A CPU backward that comes before the first XLA device breaks every backward on XLA. That is upstream's."""

import pytest
import torch

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import run_child


def _train_after_a_cpu_backward():
    import torch_xla  # noqa: F401  (The import alone does not help.)

    torch.ones(1, requires_grad=True).backward()
    embedding = small.embedding("xla")
    optimizer = te.EmbeddingOptimizer(embedding)
    with pytest.warns(UserWarning, match=r"Call torch_xla.device\(\).*set_multithreading_enabled"):
        loss = embedding(torch.tensor([1])).sum()
    with pytest.raises(RuntimeError, match="device_ready_queues_"):
        loss.backward()
    torch.autograd.set_multithreading_enabled(False)
    embedding(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert small.weights(embedding) == [1, 1.9, 3, 4, 5, 6]


@pytest.mark.xla
def test_the_first_lookup_warns_and_its_advice_works():
    run_child(_train_after_a_cpu_backward)
