"""`cross_entropy` against `F.cross_entropy` of all scores."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import torch_tpu_embed as te
from tests.retrieval import dense
from tests.retrieval.dense import close
from tests.support.devices import Counters, sync

pytestmark = pytest.mark.usefixtures("small_blocks")
ROWS = 301
TARGETS = torch.tensor([0, 300, -100, 180, 180, 127])  # 180 is in both of XLA's last two blocks.


def leaves(values, queries, device="cpu"):
    return [one.detach().to(device, copy=True).requires_grad_() for one in (values, queries)]


LAYOUTS = [(10, torch.float32), (7, torch.bfloat16)]
LAYOUTS += [
    pytest.param(dim, dtype, marks=pytest.mark.exhaustive)
    for dim in (1, 16, 64, 100, 128, 192)
    for dtype in (torch.float32, torch.bfloat16)
]


@pytest.mark.parametrize(("dim", "dtype"), LAYOUTS)
def test_two_losses_and_a_lookup_make_one_step_of_every_row(device, dim, dtype):
    """A second step of any row would show in Adagrad's numbers."""
    values, queries, ids = torch.randn(ROWS, dim).to(dtype), torch.randn(6, dim) / dim**0.5, torch.tensor([4, 4, 299])
    embedding, (weight, wanted_queries) = dense.stacked(values, device=device), leaves(values.float(), queries)
    optimizer, table, queries = te.EmbeddingOptimizer(embedding), embedding.tables["items"], queries.to(device)
    queries.requires_grad_()
    loss = table.cross_entropy(queries, TARGETS) + table.cross_entropy(2 * queries, TARGETS.flip(0), reduction="sum")
    (loss + dense.look_up(embedding, ids).sum()).backward()
    norm = te.clip_grad_norm_(embedding, 1e9)
    optimizer.step()
    sync(device)
    scores = wanted_queries @ weight.T
    wanted = F.cross_entropy(scores, TARGETS) + F.cross_entropy(2 * scores, TARGETS.flip(0), reduction="sum")
    (wanted + weight[ids].sum()).backward()
    close([loss, queries.grad, norm], [wanted, wanted_queries.grad, weight.grad.norm()])
    stepped = embedding.state_dict()["tables.items.weight"]
    close(stepped, dense.adagrad_step(values, weight.grad), 1e-5 if dtype == torch.float32 else 1e-3)
    assert (embedding.slots("later")["accumulators"] == 0.1).all()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_clipped_gradient_joins_later_ones_unless_its_table_is_frozen(is_frozen):
    values, queries = torch.randn(ROWS, 3), torch.randn(6, 3)
    embedding, (weight, _) = dense.stacked(values), leaves(values, queries)
    optimizer, table = te.EmbeddingOptimizer(embedding), embedding.tables["items"]
    table.cross_entropy(queries, TARGETS).backward()
    embedding({"before": torch.tensor([1]), "items": None, "later": None})["before"].mul(0).sum().backward()
    te.clip_grad_norm_(embedding, 0.1)
    (table.cross_entropy(-queries, TARGETS) + dense.look_up(embedding, torch.tensor([200])).sum()).backward()
    table.requires_grad_(not is_frozen)
    optimizer.step()
    F.cross_entropy(queries @ weight.T, TARGETS).backward()
    torch.nn.utils.clip_grad_norm_(weight, 0.1)
    (F.cross_entropy(-queries @ weight.T, TARGETS) + weight[200].sum()).backward()
    close(table.read_rows(range(ROWS)), values if is_frozen else dense.adagrad_step(values, weight.grad))


def assert_like_dense(values, queries, targets, device="cpu", **options):
    """In a table with no rule, whose gradient can be read."""
    table = te.Embedding(*values.shape, _weight=values.clone(), device=device)
    (weight, wanted_queries), (_, queries) = leaves(values, queries), leaves(values, queries, device)
    wanted = F.cross_entropy(wanted_queries @ weight.T, targets.cpu(), **options)
    loss, upstream = table.cross_entropy(queries, targets, **options), torch.rand_like(wanted)
    found = [loss, *torch.autograd.grad(loss, [queries, table.weight], upstream.to(device))]
    sync(device)
    close(found, [wanted, *torch.autograd.grad(wanted, [wanted_queries, weight], upstream)])


def rows_with(value):
    values = torch.randn(ROWS, 3)
    values[:130:2] = value
    return values


@pytest.mark.parametrize(
    "values",
    [torch.randn, lambda *shape: -100 - torch.rand(shape).mul(8).round(), lambda *_: rows_with(torch.nan)],
    ids=["normal", "large and negative", "NaN"],
)
def test_each_loss_and_its_gradients(device, values):
    queries = dense.whole_numbers(6, 3, low=1)
    assert_like_dense(
        values(ROWS, 3), queries, TARGETS.clamp(min=5).to(device), device, reduction="none", ignore_index=5
    )


def test_a_block_that_scores_minus_infinity_adds_nothing(device):
    values = torch.cat([torch.full((200, 1), -torch.inf), torch.zeros(101, 1)])
    loss = te.Embedding.from_pretrained(values.to(device)).cross_entropy(torch.ones(1, 1).to(device), [300])
    close(loss, torch.tensor(101.0).log())


@pytest.mark.parametrize("targets", [[], [-100, -100]])
def test_with_no_targets_the_mean_is_nan_and_gradients_are_zero(device, targets):
    assert_like_dense(torch.randn(5, 3), torch.randn(len(targets), 3), torch.tensor(targets).long(), device)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows=st.integers(1, 200), count=st.integers(1, 9), reduction=st.sampled_from(["mean", "sum", "none"]))
def test_any_sizes_on_the_plain_backend(rows, count, reduction):
    values, queries = torch.randn(rows, 4, dtype=torch.float64), torch.randn(count, 4, dtype=torch.float64)
    assert_like_dense(values, queries, torch.randint(-1, rows, (count,)), reduction=reduction, ignore_index=-1)


def test_either_side_may_be_frozen(device):
    values, queries = torch.randn(9, 2), torch.randn(3, 2)
    weight, wanted_queries = leaves(values, queries)
    F.cross_entropy(wanted_queries @ weight.T, torch.arange(3)).backward()
    table = te.Embedding(9, 2, _weight=values, optimizer=te.SGD(), device=device)
    optimizer, (_, trained) = te.EmbeddingOptimizer(table), leaves(values, queries, device)
    table.cross_entropy(queries.to(device), range(3)).backward()
    close(table.read_rows(range(9), "gradient"), weight.grad)
    optimizer.zero_grad()
    assert not table.requires_grad_(False).cross_entropy(queries.to(device), range(3)).requires_grad
    table.cross_entropy(trained, range(3)).backward()
    close(trained.grad, wanted_queries.grad)
    assert not table.read_rows(range(9), "gradient").any()


def test_a_table_that_is_frozen_after_the_forward_gets_nothing(device):
    table = te.Embedding(9, 2, optimizer=te.SGD(), device=device)
    loss = table.cross_entropy(torch.ones(1, 2).to(device), [3])
    table.requires_grad_(False)
    loss.backward()
    assert not table.read_rows(range(9), "gradient").any()


def test_under_autocast_and_checkpointing_and_with_queries_that_change_later():
    table = te.Embedding(9, 2, optimizer=te.SGD())
    weight, queries = leaves(table.weight.detach(), torch.randn(3, 2))
    F.cross_entropy(queries.detach() @ weight.T, torch.arange(3)).backward()
    te.EmbeddingOptimizer(table)
    reused = queries * 1
    with torch.autocast("cpu"):
        loss = table.cross_entropy(reused, range(3)) + checkpoint(
            table.cross_entropy, queries, range(3), use_reentrant=False
        )
    reused.zero_()
    loss.backward()
    close(table.read_rows(range(9), "gradient"), 2 * weight.grad)


@pytest.mark.parametrize("rule", [te.SGD(), None])
@pytest.mark.parametrize("change", ["step", "write_rows"])
def test_backward_refuses_a_table_that_has_changed(device, rule, change):
    table = te.Embedding(9, 2, optimizer=rule, device=device)
    optimizer = te.EmbeddingOptimizer(table) if rule else torch.optim.SGD(table.parameters())
    loss = table.cross_entropy(torch.ones(1, 2).to(device), [3])
    table(torch.tensor([3])).sum().backward()
    optimizer.step() if change == "step" else table.write_rows([3], torch.ones(1, 2))
    with pytest.raises(RuntimeError, match="modified in place since cross_entropy read it"):
        loss.backward()


@pytest.mark.parametrize("keys", [te.Hashed(), te.Vocabulary()])
def test_a_table_with_keys_refuses(keys):
    with pytest.raises(ValueError, match=f"keys={type(keys).__name__}.*sampled_softmax"):
        te.Embedding(6, 4, keys=keys, optimizer=te.SGD()).cross_entropy(torch.ones(1, 4), [0])


def test_gradients_that_would_be_lost_raise():
    table, queries = te.Embedding(9, 2, optimizer=te.SGD()), torch.ones(1, 2, requires_grad=True)
    table.cross_entropy(queries, [3]).backward()
    with pytest.raises(RuntimeError, match="whose rule no optimizer applies"):
        torch.optim.SGD(table.parameters()).step()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(table.cross_entropy(queries, [3]), queries, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        table.requires_grad_(False).cross_entropy(forward_ad.make_dual(torch.ones(1, 2), torch.ones(1, 2)), [3])


@pytest.mark.xla
@pytest.mark.parametrize("targets_on", ["cpu", "xla"])
def test_compiles_stop_and_nothing_falls_back(targets_on):
    table = te.Embedding(ROWS, 4, optimizer=te.Adagrad(), device="xla")
    optimizer = te.EmbeddingOptimizer(table)
    for step in range(5):
        if step == 2:
            counters = Counters()
        targets = torch.randint(ROWS, (8,)).masked_fill(torch.arange(8) < step, -100)
        table.cross_entropy(table(torch.randint(ROWS, (8,))), targets.to(targets_on)).backward()
        optimizer.step()
        sync()
    assert (counters.compiles, counters.executions, counters.fallbacks) == (0, 3, [])


@pytest.mark.xla
def test_a_bad_target_on_the_device_is_raised_by_the_next_call():
    table, queries = te.Embedding(6, 4, optimizer=te.SGD(), device="xla"), torch.ones(2, 4).to("xla")
    losses = table.cross_entropy(queries, torch.tensor([1, 2**32 + 1]).to("xla"), reduction="none")
    sync()
    assert losses.cpu().count_nonzero() == 1
    with pytest.raises(te.InvalidIdError, match=r"query 1 has the target 4294967297.*was ignored"):
        table.cross_entropy(queries, [0, 0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"queries": torch.ones(2, 5)}, ValueError, r"queries must have shape \[n, 4\]. Received: \[2, 5\]"),
        ({"targets": [-100, 6]}, te.InvalidIdError, r"query 1 has the target 6, which is not in \[0, 6\)"),
        ({"targets": [-1, 0]}, te.InvalidIdError, "query 0 has the target -1"),
        ({"targets": [2**32, 0]}, te.InvalidIdError, "the target 4294967296"),
        ({"targets": torch.tensor([156, 0], dtype=torch.uint8)}, te.InvalidIdError, "the target 156"),
        ({"targets": [1]}, ValueError, r"targets must have shape \[2\], one for each query. Received: \[1\]"),
        ({"targets": torch.ones(2)}, ValueError, "targets must be integers. Received torch.float32"),
        ({"ignore_index": None}, ValueError, "ignore_index must be a 64-bit int. Received: None"),
        ({"reduction": "avg"}, ValueError, "'avg'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        te.Embedding(6, 4).cross_entropy(**{"queries": torch.ones(2, 4), "targets": [1, 2], **change})
