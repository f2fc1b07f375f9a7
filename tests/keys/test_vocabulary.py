"""What the manual says of a `Vocabulary`, beyond what the random programs cover."""

import copy
import functools
import pickle
import threading
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torch_tpu_embed as te
from tests.distributed.worlds import World
from tests.keys import twins
from tests.support.devices import Counters, sync


def make(size=4, dim=2, rule=None, kind=te.Embedding, **options):
    keys = te.Vocabulary(options.pop("min_count", 1), options.pop("evict", True))
    table = kind(size, dim, keys=keys, optimizer=rule or te.SGD(1.0), **options)
    return table, te.EmbeddingOptimizer(table)


def train(table, optimizer, keys):
    table(torch.tensor(keys)).sum().backward()
    optimizer.step()
    return table.keys().tolist()


def embedding(size=8, rule=None, feature=None, **options):
    table = te.TableConfig(size, 2, name="t", **{"keys": te.Vocabulary(), **options})
    return te.TPUEmbedding(te.FeatureConfig(table, **feature or {}), rule or te.SGD(1.0))


@pytest.mark.parametrize(
    "rule", [te.SGD(0.1), te.RowwiseAdagrad(0.1), te.Adam(0.1), te.FTRL(0.1), te.AdagradMomentum(0.1, momentum=0.9)]
)
def test_it_trains_as_a_plain_table_on_renumbered_ids(rule):
    twins.check_against_plain(World("alone", 1, {"device": "cpu"}), te.Vocabulary(), rule)


@pytest.mark.xla
def test_it_trains_as_a_plain_table_on_xla():
    twins.check_against_plain(World("alone", 1, {"device": "xla"}, sync=sync), te.Vocabulary(), te.Adam(0.1), 3)


def test_the_oldest_leaves_and_among_equals_the_lower_key():
    table, optimizer = make(3)
    assert train(table, optimizer, [5, -7, 9]) == [-7, 5, 9]
    assert train(table, optimizer, [1]) == [1, 5, 9]
    assert train(table, optimizer, [5, 2]) == [1, 2, 5]
    with pytest.warns(UserWarning, match="is full, so new keys read zeros"):
        assert train(table, optimizer, [40, 30, 20, -10]) == [-10, 20, 30]


def test_a_table_that_does_not_evict_warns_once():
    table, optimizer = make(2, evict=False)
    with pytest.warns(UserWarning, match="evict=False") as caught:
        assert [train(table, optimizer, [key, key + 1]) for key in (1, 3, 5)] == [[1, 2]] * 3
    assert len(caught) == 1 and not table(torch.tensor([3])).any()


def test_an_evicted_key_starts_afresh():
    table, optimizer = make(1, rule=te.Adagrad(1.0), min_count=2)
    first = table(torch.tensor([5, 5])).detach()[:1]
    assert [train(table, optimizer, keys) for keys in ([5], [6, 6], [5])] == [[5], [6], [6]]
    assert torch.equal(table(torch.tensor([5])), first)
    assert table.read_rows([5], "accumulators").eq(0.1).all()


def test_the_seed_comes_from_torchs_generator():
    def first_row(seed, size):
        torch.manual_seed(seed)
        table, _ = make(size)
        torch.rand(size)
        return table(torch.arange(size) + 8 - size)[-1]

    assert torch.equal(first_row(1, 3), first_row(1, 8)) and not torch.equal(first_row(1, 3), first_row(2, 3))


def test_other_lookups_change_nothing():
    module, keys = embedding(keys=te.Vocabulary(2)), torch.tensor([1, 1, 2])
    before = module.state_dict()
    module.eval()(keys)
    with torch.no_grad():
        module.train()(keys)
    module.tables["t"].eval()
    module(keys)
    module.train().enqueue(keys, training=False)
    module.requires_grad_(False)(keys)
    module.enqueue(keys)
    torch.testing.assert_close(module.state_dict(), before)
    module.eval().requires_grad_(True).enqueue(keys)
    assert module.tables["t"].keys().tolist() == [1]


def test_the_last_65536_waiting_keys_keep_their_counts():
    table, optimizer = make(100, 1, min_count=2)
    for start in range(0, 400_000, 10_000):
        train(table, optimizer, np.arange(start, start + 10_000))
        waiting = table.state_dict()["vocabulary_waiting"][:, 0]
        assert min(start + 10_000, 65_536) <= len(waiting) <= 2 * 65_536 + 10_000
        assert torch.equal(waiting, torch.arange(start + 10_000 - len(waiting), start + 10_000))
    assert train(table, optimizer, [0, 400_000 - 65_536]) == [400_000 - 65_536]


@pytest.mark.parametrize("min_count", [1, 2])
def test_memory_is_flat_under_ever_new_keys(min_count):
    (table, optimizer), losses, peaks = make(8000, 4, min_count=min_count), [], []
    train(table, optimizer, [0, 0])
    tracemalloc.start()
    for step in range(120):
        keys = torch.arange(5000) + 5000 * step
        losses.append(table(torch.cat([keys, keys[:500]])).sum())
        losses[-1].backward()
        optimizer.step()
        del losses[:-3]
        if step % 40 == 39:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.reset_peak()
    tracemalloc.stop()
    assert peaks[2] < 1.05 * peaks[1] + 100_000


# Input


def test_the_error_for_floats_does_not_advise_converting_them():
    with pytest.raises(ValueError, match="floats round large keys"):
        embedding()(te.Ragged.from_lists([[-1, 2**63 + 1]]))


def test_a_key_is_read_by_its_bits():
    module = embedding(feature={"padding_id": 2**64 - 2})
    expected = module(torch.tensor([-1, 3, -2]))
    assert expected[:2].all() and not expected[2].any()
    unsigned = np.array([2**64 - 1, 3, 2**64 - 2], np.uint64)
    kinds = [unsigned, torch.from_numpy(unsigned), np.array([-1, 3, -2], np.int8), np.array([-1, 3, -2], ">i8")]
    for ids in [*kinds, torch.tensor([-1, 3, -2], dtype=torch.int32), te.Ragged.from_lists(unsigned[:, None].tolist())]:
        assert torch.equal(module(ids), expected)
    assert module.tables["t"].keys().tolist() == [-1, 3]
    assert torch.equal(module.tables["t"].read_rows([2**64 - 1, 3, -2]), expected)


class Keyed:
    keys, values = lambda self: ["f"], lambda self: torch.tensor([2**40, -5, 2**40])
    lengths, weights_or_none = lambda self: torch.tensor([2, 0, 1]), lambda self: None


@pytest.mark.parametrize("keys", [te.Hashed(), te.Vocabulary()])
@pytest.mark.parametrize("length", [0, 2])
def test_every_kind_of_input(keys, length):
    module = embedding(keys=keys, feature={"name": "f", "padding_id": 0, "max_sequence_length": length})
    dense = torch.tensor([[2**40, -5], [0, 0], [2**40, 0]])
    bags = te.Ragged.from_lists([[2**40, -5], [], [2**40]])
    nested = torch.nested.nested_tensor_from_jagged(bags.values, bags.row_splits)
    expected = module(dense)
    for ids in (dense.numpy(), bags, nested, dense.to_sparse(), dense.to_sparse_csr(), Keyed()):
        assert torch.equal(module(ids), expected)
    assert module(te.Ragged.from_lists([])).shape == (0, *expected.shape[1:])


@pytest.mark.parametrize(("combiner", "scale"), [("sum", 3), ("mean", 3 / 7), ("sqrtn", 3 / 5)])
def test_a_key_with_no_row_counts_in_its_bag(combiner, scale):
    module = embedding(combiner=combiner).eval()
    module.tables["t"].write_rows([1], [[1.0, 2.0]])
    pooled = module(te.Ragged.from_lists([[1, 2], [2]]), te.Ragged.from_lists([[3.0, 4.0], [1.0]]))
    torch.testing.assert_close(pooled, torch.tensor([[scale, 2.0 * scale], [0, 0]]))


@pytest.mark.parametrize("keys", [te.Hashed(), te.Vocabulary()])
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_the_bag_is_torchs_on_renumbered_ids(keys, mode, device):
    pool, ids, offsets = torch.tensor([-1, 2**62, -9, 7]), torch.tensor([1, 0, 2, 3, 3, 0]), torch.tensor([0, 3, 3, 5])
    torch_mode = mode.replace("weighted", "sum")
    ours = te.EmbeddingBag(1000, 2, mode=torch_mode, padding_idx=-1, keys=keys, optimizer=te.SGD(1.0), device=device)
    theirs, optimizer = nn.EmbeddingBag(4, 2, mode=torch_mode, padding_idx=0), te.EmbeddingOptimizer(ours)
    ours.write_rows(pool[1:], theirs.weight[1:])
    weights = [
        torch.linspace(1, 2, 6).to(one).requires_grad_() if mode == "weighted" else None for one in (device, "cpu")
    ]
    outputs = ours(pool[ids], offsets, weights[0]), theirs(ids, offsets, weights[1])
    for output in outputs:
        output.square().sum().backward()
    optimizer.step()
    sync(device)
    torch.testing.assert_close(outputs[0].cpu(), outputs[1])
    torch.testing.assert_close(ours.read_rows(pool[1:]), (theirs.weight - theirs.weight.grad)[1:].detach())
    if mode == "weighted":
        torch.testing.assert_close(weights[0].grad.cpu(), weights[1].grad)


@pytest.mark.parametrize("keys", [te.Hashed(), te.Vocabulary()])
def test_padding_idx_is_a_key(keys):
    table = te.Embedding(1, 2, padding_idx=-1, keys=keys, optimizer=te.SGD(1.0))
    optimizer, before = te.EmbeddingOptimizer(table), table(torch.tensor(0)).detach()
    rows = table(torch.tensor([[-1, 0], [-1, -1]]))
    assert table.padding_idx == -1 and before.all() and rows.any(2).tolist() == [[False, True], [False, False]]
    rows.sum().backward()
    optimizer.step()
    torch.testing.assert_close(table.read_rows([0])[0], before - 1)


@pytest.mark.xla
@pytest.mark.parametrize("kind", [te.Embedding, te.EmbeddingBag])
def test_keys_on_the_device_are_refused(kind):
    with pytest.raises(ValueError, match="on the host: leave them there"):
        kind(4, 2, keys=te.Hashed(), device="xla")(torch.tensor([[1]]).to("xla"))


def test_prepare_runs_in_loader_workers():
    module = embedding(100, keys=te.Vocabulary(2))
    twin, batches = copy.deepcopy(module), [torch.arange(6).view(3, 2) + step for step in range(6)]
    for batch, ids in zip(DataLoader(batches, None, collate_fn=module.prepare, num_workers=2), batches):
        assert repr(batch) == "Batch(ids=6)" and torch.equal(module(batch), twin(ids))
    assert module.tables["t"].keys().tolist() == list(range(1, 10))


def test_a_batch_is_its_own_and_can_be_used_again():
    module, bags = embedding(keys=te.Vocabulary(2)), te.Ragged.from_lists([[1], [2, 3]])
    batch = pickle.loads(pickle.dumps(module.prepare))(bags)
    bags.values.zero_(), bags.row_splits.zero_()
    assert not module(batch).any() and module(batch).all() and module.tables["t"].keys().tolist() == [1, 2, 3]


def test_bad_input_admits_nothing():
    keyed, plain = te.TableConfig(4, 2, name="t", keys=te.Vocabulary()), te.TableConfig(4, 2)
    module = te.TPUEmbedding([te.FeatureConfig(keyed), te.FeatureConfig(plain)], te.SGD())
    with pytest.raises(te.InvalidIdError):
        module([torch.tensor([9]), torch.tensor([9])])
    assert module([None, torch.tensor([1])])[0] is None and not len(module.tables["t"].keys())


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda: te.Vocabulary(0), "min_count must be an int"),
        (lambda: te.Vocabulary(evict=1), "evict must be a boolean"),
        (lambda: te.Hashed(2**64), "seed must be an int of at most 64 bits"),
        (lambda: te.TableConfig(4, 2, keys=te.Vocabulary), "keys must be None, Hashed"),
        (lambda: te.Embedding(4, 2, keys="hashed"), "keys must be None, Hashed"),
        (lambda: te.Embedding(4, 2, 2**64, keys=te.Hashed()), "padding_idx must be an int of at most 64 bits"),
        (lambda: embedding(initializer=nn.init.xavier_normal_), "must work row by row"),
        (lambda: embedding(initializer=torch.ones(8, 2)), "use write_rows"),
        (lambda: te.Embedding.from_pretrained(torch.ones(4, 2), keys=te.Vocabulary()), "call write_rows"),
        (lambda: embedding(initializer=functools.partial(nn.init.normal_, generator=torch.Generator())), "generator"),
        (lambda: setattr(te.Embedding(4, 2), "weight", make()[0].weight), "Give both the same keys"),
        (lambda: make()[0].share_memory(), "cannot be in shared memory"),
        (lambda: te.Embedding(4, 2, keys=te.Vocabulary()).share_memory(), "cannot be in shared memory"),
    ],
)
def test_refusals(build, match):
    with pytest.raises((ValueError, RuntimeError), match=match):
        build()


@pytest.mark.xla
def test_sparsecore_takes_hashed_tables_and_refuses_a_vocabulary():
    def build(keys, **placement):
        torch.manual_seed(0)
        return te.TPUEmbedding(te.FeatureConfig(te.TableConfig(64, 8, name="t", keys=keys)), te.SGD(), **placement)

    with pytest.raises(ValueError, match="does not support the Vocabulary of table 't'"):
        build(te.Vocabulary(), backend="sparsecore")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        emulated = build(te.Hashed(), backend="sparsecore")
    torch.testing.assert_close(emulated(twins.KEYS).cpu(), build(te.Hashed())(twins.KEYS))


# Autograd


def test_a_recomputation_counts_nothing_and_reads_what_the_forward_read():
    def gradient(wrap):
        torch.manual_seed(0)
        (table, _), scale = make(8, min_count=2), torch.ones(2, requires_grad=True)
        loss = sum(
            wrap(lambda keys: (table(keys) * scale).square().sum())(torch.tensor(keys))
            for keys in ([1, 2, 2, 3], [1, 4])
        )
        loss.backward()
        return (
            table.keys(),
            scale.grad,
            table.read_rows([1, 2, 3], "gradient"),
            te.summary(table).tables["Embedding"]["unknown_keys"],
        )

    recomputed = gradient(lambda function: functools.partial(checkpoint, function, use_reentrant=False))
    torch.testing.assert_close(recomputed, gradient(lambda function: function))
    assert recomputed[0].tolist() == [1, 2]


def test_a_recomputation_that_could_be_of_either_lookup_raises():
    table, _ = make(min_count=2)
    losses = [checkpoint(lambda keys: table(keys).square().sum(), torch.tensor([1]), use_reentrant=False) for _ in "ab"]
    with pytest.raises(RuntimeError, match="cannot tell which lookup is being recomputed"):
        sum(losses).backward()


def test_reentrant_checkpointing_raises():
    (table, _), scale = make(), torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="Look up outside the checkpointed function"):
        checkpoint(lambda scale: table(torch.tensor([1])) * scale, scale, use_reentrant=True)


def test_a_late_gradient_never_reaches_another_key():
    table, optimizer = make(1)
    loss = table(torch.tensor([1])).sum()
    loss.backward()
    optimizer.step()
    assert train(table, optimizer, [2]) == [2]
    with pytest.raises(RuntimeError, match="have gone to other keys since this lookup"):
        loss.backward()
    assert not table.read_rows([2], "gradient").any()


@pytest.mark.parametrize("where", ["shard._admit", "draw.draw_rows"])
@pytest.mark.parametrize("is_write", [False, True])
def test_an_interruption_leaves_no_key_with_anothers_row(where, is_write):
    table, optimizer = make(3, rule=te.Adagrad(1.0))
    train(table, optimizer, [1, 2])
    twin, keys = copy.deepcopy(table), torch.tensor([3, 4, 5])
    with mock.patch(f"torch_tpu_embed._keys.{where}", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        table.write_rows(keys, torch.ones(3, 2)) if is_write else table(keys)
    assert set(table.keys().tolist()) <= {1, 2}
    assert torch.equal(table(keys), twin(keys)) and table.read_rows(keys, "accumulators").eq(0.1).all()


def test_a_backward_in_evaluation_mode_warns_once_of_keys_with_no_row():
    table, optimizer = make()
    train(table, optimizer, [1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(table.eval(), optimizer, [1])
        table(torch.tensor([2]))
        with pytest.warns(UserWarning, match=r"evaluation mode.*Call model\.train\(\)"):
            assert train(table, optimizer, [1, 2]) == [1]
        train(table, optimizer, [3])


def test_a_backward_through_a_frozen_vocabulary_does_not_warn():
    table, scale = make()[0].eval().requires_grad_(False), torch.ones(2, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (table(torch.tensor([1])) * scale).sum().backward()
    assert scale.grad.tolist() == [0, 0]


def test_a_refused_write_changes_no_key():
    table = te.Embedding(1, 1, keys=te.Vocabulary())
    table.write_rows([1], [[1.0]])
    nn.utils.parametrize.register_parametrization(table, "weight", nn.Tanh())
    for change in (lambda: table.write_rows([2], [[2.0]]), lambda: table.reset_rows([1])):
        with pytest.raises(RuntimeError, match="computed from other Parameters"):
            change()
        assert table.keys().tolist() == [1]


@pytest.mark.parametrize("key", [0, 1])
def test_a_gradient_from_before_a_reset_is_refused(key):
    table, _ = make()
    loss = table(torch.tensor([key])).sum()
    table.reset_parameters()
    with pytest.raises(RuntimeError, match="have gone to other keys since this lookup"):
        loss.backward()


def test_a_batch_that_was_queued_before_a_reset_is_dropped():
    module = embedding()
    module.enqueue(torch.tensor([1]))
    module.to("meta").to_empty(device="cpu").enqueue(torch.tensor([5]))
    with pytest.raises(RuntimeError, match="emptied after this batch was enqueued"):
        module.dequeue()
    assert torch.equal(module.dequeue(), module.tables["t"].read_rows([5]))


def test_threads_share_a_vocabulary():
    table, _ = make(40_000, 1)
    threads = [
        threading.Thread(target=lambda n=n: [table(torch.arange(500) * 7 + 2000 * i + n) for i in range(20)])
        for n in range(4)
    ]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    keys = {7 * j + 2000 * i + n for j in range(500) for i in range(20) for n in range(4)}
    assert table.keys().tolist() == sorted(keys) and table.read_rows(table.keys()).all()


def test_under_torch_compile():
    table, optimizer = make()
    assert train(torch.compile(table, backend="eager"), optimizer, [2**50, -3]) == [-3, 2**50]


# Tables


def test_without_a_rule_it_serves_what_it_has_loaded():
    trained, optimizer = make()
    train(trained, optimizer, [5, 6])
    served = te.Embedding(9, 2, keys=te.Vocabulary())
    with pytest.warns(UserWarning, match="has no rule, so its Vocabulary admits no keys"):
        assert not served(torch.tensor([5])).any()
    served.load_state_dict(trained.state_dict())
    assert torch.equal(served(torch.tensor([6, 7, 5])), trained.read_rows([6, 7, 5]))
    assert served.keys().tolist() == [5, 6]


def test_moves_keep_the_keys_and_the_meta_device_forgets_them(device):
    table, optimizer = make(rule=te.Adagrad(0.1))
    train(table, optimizer, [5, 6])
    before = table.read_rows([5, 6]).bfloat16()
    assert torch.equal(table.to(device, torch.bfloat16)(torch.tensor([5, 6, 7])).cpu()[:2], before)
    assert table.read_rows([7]).all() and table.read_rows([7], "accumulators").eq(0.1).all()
    assert not len(table.to("meta").to_empty(device="cpu").keys())


def test_reset_parameters_forgets_every_key():
    table, _ = make()
    before = table(torch.tensor([5])).detach()
    table.reset_parameters()
    assert not len(table.keys()) and not table.weight.any() and not torch.equal(table(torch.tensor([5])), before)


def test_summary():
    table, optimizer = make(2, min_count=2)
    for keys in ([1, 1, 2, 2, 3], [4, 4, 5]):
        train(table, optimizer, keys)
    table.eval()(torch.tensor([9, 9, 4]))
    figures = te.summary(table).tables["Embedding"]
    expected = {"keys": 2, "full": 1, "waiting_keys": 2, "unknown_keys": 4, "admitted_keys": 3, "evicted_keys": 1}
    assert expected.items() <= figures.items() and "100%" in str(te.summary(table))


@pytest.mark.xla
def test_compiles_stop_though_the_number_of_new_keys_varies():
    random, (table, optimizer) = np.random.default_rng(0), make(700, 8, te.Adagrad(0.1), te.EmbeddingBag, device="xla")
    for step in range(30):
        if step == 1:
            counters = Counters()
        lengths, spread = random.integers(9, size=64), [2**62, 3, 3, 300, 10_000][step % 5]
        table(te.Ragged.from_lengths(random.integers(spread, size=lengths.sum()), lengths)).square().sum().backward()
        optimizer.step()
        sync()
    assert (counters.compiles, counters.executions, counters.fallbacks) == (0, 29, [])
    assert te.summary(table).tables["EmbeddingBag"]["evicted_keys"] > 1000
