"""What the backend cannot do is an error that changes nothing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import torch_tpu_embed as te
from tests.sparsecore import support
from tests.sparsecore.support import loss_of, make_batch, make_model, state_of
from tests.support.devices import Counters, sync
from torch_tpu_embed._xla import adapter, sparsecore

pytestmark = pytest.mark.filterwarnings(support.QUIET)


def one_table(rule, size=10, dim=8, device="meta", **options):
    table = te.TableConfig(size, dim, name="t", **options)
    return te.TPUEmbedding(te.FeatureConfig(table), rule, device=device, backend="sparsecore")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": None}, "table 't' has no update rule"),
        ({"rule": te.Adam()}, "supports SGD and Adagrad, but table 't' has Adam"),
        ({"rule": te.RowwiseAdagrad()}, "has RowwiseAdagrad"),
        ({"rule": te.AdagradMomentum()}, "has AdagradMomentum"),
        ({"rule": te.FTRL()}, "has FTRL"),
        ({"dtype": torch.bfloat16}, "table 't' is torch.bfloat16"),
        ({"quantization_config": te.QuantizationConfig(4, 0, 1)}, "quantization_config of table 't'"),
        ({"dim": 5000}, "table 't' has 5000"),
        ({"device": "cpu"}, "cannot hold tables on 'cpu'"),
    ],
)
def test_unsupported_tables(arguments, message):
    with pytest.raises(ValueError, match=message):
        one_table(**{"rule": te.SGD(), **arguments})


@pytest.mark.parametrize("generation", ["v4", "v5e", "v5litepod"])
def test_generations_without_the_ops(generation):
    with pytest.raises(ValueError, match=f"v5p or v6e TPU, not {generation}"):
        sparsecore.cores_per_chip(generation)


@pytest.mark.xla
def test_the_real_ops_need_a_mesh_where_there_are_several_chips(monkeypatch):
    """The tests' CPU devices stand for the chips. The refusal comes before any op is traced."""
    chips, on_meta = adapter.device_count(), one_table(te.SGD())
    assert chips > 1
    monkeypatch.setattr(adapter, "tpu_generation", lambda: "v5p")
    for place in (
        lambda: one_table(te.SGD(), device="xla"),
        lambda: on_meta.to_empty(device="xla"),
        lambda: sparsecore.self_check(torch.device("xla")),
    ):
        with pytest.raises(
            ValueError, match=f"needs a mesh where there are {chips} chips.*use_spmd.*TPU_VISIBLE_CHIPS"
        ):
            place()
    assert on_meta.tables["t"].weight.is_meta


@pytest.mark.xla
def test_a_table_too_large_for_a_chip():
    with pytest.raises(ValueError, match="at most 15 GiB .* need 47.7 GiB"):
        one_table(te.SGD(), 10**8, 128, "xla")


@pytest.mark.xla
def test_moves_and_casts():
    model = make_model(te.Adagrad(), backend="sparsecore")
    for move, message in [(model.cpu, "cannot hold tables on 'cpu'"), (model.bfloat16, "only float32")]:
        with pytest.raises(ValueError, match=message):
            move()
    assert {(one.device.type, one.dtype) for one in model.parameters()} == {("xla", torch.float32)}
    support.assert_same_state(model, make_model(te.Adagrad()))


@pytest.mark.xla
def test_a_gradient_through_weight():
    model = one_table(te.SGD(), device="xla")
    optimizer, before = te.EmbeddingOptimizer(model), state_of(model)
    with pytest.raises(RuntimeError, match="reached .weight of table 't', but backend='sparsecore'"):
        model.tables["t"].weight.sum().backward()
    optimizer.step()
    torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)


@pytest.mark.xla
def test_clamping_a_gradient():
    model = one_table(te.SGD(), device="xla")
    model(np.arange(4)).sum().backward()
    with pytest.raises(RuntimeError, match=r"clamp\w*\(\) cannot change the gradient of table 't'.*clipvalue"):
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
    assert model.tables["t"].weight.grad.sum() == 32


@pytest.mark.xla
def test_a_batch_that_needs_too_many_passes():
    with support.small_hardware(distinct=8):
        model = one_table(te.SGD(), 2000, device="xla")
    with pytest.raises(ValueError, match="asks another for 1,000 ids of 1,000 distinct rows"):
        model(np.arange(2000))
    with pytest.raises(ValueError, match="asks another for 40,000 ids of 1 distinct rows"):
        model(np.zeros(80_000, np.int64))
    assert torch.equal(model(np.arange(4)).cpu(), model.state_dict()["tables.t.weight"][:4])


@pytest.mark.xla
def test_too_many_bags_in_a_lookup_or_a_step():
    model = one_table(te.SGD(), device="xla")
    optimizer, before = te.EmbeddingOptimizer(model), state_of(model)
    with pytest.raises(ValueError, match="at most 262,144 output vectors .* have 300,000"):
        model(np.zeros(300_000, np.int64))
    for _ in range(2):
        model(np.arange(160_000) % 10).sum().backward()
    with pytest.raises(ValueError, match="have 320,000"):
        optimizer.step()
    torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)


@pytest.mark.xla
def test_too_many_rates_in_a_stack():
    sizes = {f"t{index}": 3 for index in range(33)}
    model = make_model(te.SGD(), sizes=sizes, backend="sparsecore")
    optimizer = te.EmbeddingOptimizer(model)
    for index, group in enumerate(optimizer.param_groups):
        group["lr"] = 1 / (index + 1)
    loss_of(model, make_batch(0, sizes=sizes)).backward()
    with pytest.raises(ValueError, match="32 passes, with at least one for each learning rate"):
        optimizer.step()
    support.assert_same_state(model, make_model(te.SGD(), sizes=sizes))


@pytest.mark.xla
def test_passes_are_graphs_of_their_own_so_one_full_graph_is_refused():
    import torch_xla

    tables = [te.TableConfig(10, 8, torch.nn.init.zeros_, te.SGD(rate), name=str(rate)) for rate in (1, 2)]
    embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], backend="sparsecore")
    optimizer = te.EmbeddingOptimizer(embedding)
    sum(embedding([torch.tensor([3])] * 2)).sum().backward()
    with pytest.raises(RuntimeError, match="2 passes.*full_graph"):
        torch_xla.compile(optimizer.step, full_graph=True)()
    counters = Counters()
    optimizer.step()
    sync()
    assert counters.executions == 2
    assert [weight.sum() for weight in embedding.state_dict().values()] == [-8, -16]


def test_a_process_group(tmp_path):
    """Both ranks are threads here, since each refuses before it needs a device."""

    def make(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        group = dist.ProcessGroup(store, rank, 2)
        group._register_backend(torch.device("cpu"), group.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, 2))
        group._set_default_backend(group.BackendType.GLOO)
        with pytest.raises(ValueError, match="cannot shard over a process_group of 2 ranks"):
            make_model(te.SGD(), device="meta", process_group=group, backend="sparsecore")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(make, range(2)))
