"""The hosts of a mesh each have the whole vocabulary, and must give keys the same rows without a word to each other."""

import pytest
import torch

import torch_tpu_embed as te
from tests.distributed.worlds import make_mesh
from tests.support.devices import run_child, sync
from torch_tpu_embed._xla import adapter


def _host(keeps_results):
    torch.manual_seed(0)
    table = te.Embedding(8, 2, optimizer=te.SGD(0.1), keys=te.Vocabulary(), mesh=make_mesh(2))
    optimizer, kept = te.EmbeddingOptimizer(table), []
    for first in range(0, 24, 4):
        result = table(torch.arange(first, first + 4))  # It has no backward.
        kept += [result] * keeps_results
        del result
        table(torch.tensor([100, 101])).sum().backward()
        optimizer.step()
        sync()
    return table, kept


def _two_hosts():
    """XLA's CPU device cannot span processes, so one process is told that there are two, and plays each in turn."""
    import torch_xla

    torch_xla.runtime.use_spmd()
    torch_xla.device()
    adapter.spmd_host_count = lambda: 2
    (first, kept), (second, _) = _host(keeps_results=True), _host(keeps_results=False)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="have gone to other keys"):
        kept[0].sum().backward()

    module = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(2, 2, keys=te.Vocabulary())), te.SGD(), mesh=make_mesh(2))
    for _ in range(3):
        module.enqueue(torch.arange(10))
    answered, _ = module.dequeue(), module.dequeue()
    module.apply_gradients(answered)
    module.enqueue(torch.arange(10, 20))  # It evicts the keys of a batch that was dequeued, and of one that waits.
    with pytest.raises(RuntimeError, match="have gone to other keys"):
        module.apply_gradients(answered)
    with pytest.raises(RuntimeError, match="have gone to other keys"):
        module.dequeue()
    assert module.dequeue().cpu().any()


@pytest.mark.xla
def test_hosts_agree_whichever_results_they_keep():
    run_child(_two_hosts, devices=2)
