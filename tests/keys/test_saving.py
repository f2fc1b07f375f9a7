"""Vocabularies in state dicts, checkpoints and pickles: exact resumption, other capacities, and damage."""

import pickle

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.checkpoint.support import assert_refused, assert_same, read_manifest, rewrite_manifest, snapshot
from tests.keys import twins
from tests.support.devices import sync
from tests.test_package import classes_named_by
from torch_tpu_embed._checkpoint import vocabularies

pytestmark = pytest.mark.filterwarnings("ignore:Table .* is full")


def make(size=14, keys=te.Vocabulary(2), **placement):  # noqa: B008
    return twins.embedding(keys, size, te.Adam(0.1), placement)


def train(module, seeds, device="cpu"):
    for seed in seeds:
        twins.step(module, te.EmbeddingOptimizer(module), twins.batch(twins.KEYS, seed))
        sync(device)
    return module


def by_checkpoint(old, new, folder):
    te.save(old, folder)
    te.load(new, folder)
    return new


def by_state_dicts(old, new, folder):
    torch.save([old.state_dict(), te.EmbeddingOptimizer(old).state_dict()], folder / "state")
    model_state, optimizer_state = torch.load(folder / "state", weights_only=True)
    new.load_state_dict(model_state)
    te.EmbeddingOptimizer(new).load_state_dict(optimizer_state)
    return new


def by_pickle(old, new, folder):
    return pickle.loads(pickle.dumps(old))


def by_pickle_between_state_dicts(old, new, folder):
    te.EmbeddingOptimizer(new).load_state_dict(te.EmbeddingOptimizer(old).state_dict())
    new = pickle.loads(pickle.dumps(new))
    new.load_state_dict(old.state_dict())
    return new


@pytest.mark.parametrize(
    ("way", "device"),
    [
        *((way, "cpu") for way in (by_checkpoint, by_state_dicts, by_pickle, by_pickle_between_state_dicts)),
        pytest.param(by_checkpoint, "xla", marks=[pytest.mark.xla, pytest.mark.exhaustive]),
    ],
)
def test_a_run_that_evicts_resumes_exactly(way, device, tmp_path):
    unbroken = train(make(device=device), range(4), device)
    resumed = way(unbroken, make(device=device), tmp_path)
    assert_same(snapshot(train(resumed, range(4, 9), device)), snapshot(train(unbroken, range(4, 9), device)))
    figures = te.summary(resumed).tables["third"]
    assert figures["evicted_keys"] and figures["waiting_keys"]


def test_a_pickle_names_only_exported_classes():
    module = train(make(), range(1))
    named = classes_named_by([module, module.prepare, make(keys=te.Hashed())])
    assert {"Hashed", "Vocabulary"} <= {name.split(".")[0] for name in named} <= set(te.__all__)


@pytest.mark.parametrize("rule", [None, te.SGD()])
def test_a_model_on_the_meta_device_takes_a_state_dict(rule):
    old = te.Embedding(4, 2, keys=te.Vocabulary(), optimizer=rule)
    old.write_rows([2**50], [[1.0, 2.0]])
    new = te.Embedding(4, 2, keys=te.Vocabulary(), optimizer=rule, device="meta")
    new.load_state_dict(old.state_dict(), assign=True)
    assert_same(new.state_dict(), old.state_dict())


def test_a_table_with_no_rule_serves_a_checkpoint_in_another_capacity(tmp_path):
    trained = te.Embedding(8, 2, keys=te.Vocabulary(), optimizer=te.Adagrad())
    for key in (5, -6, 2**40):
        trained(torch.tensor([key]))
    with pytest.warns(UserWarning, match="no room for 1 of the 3 saved keys"):
        served = by_checkpoint(trained, te.Embedding(2, 2, keys=te.Vocabulary()), tmp_path)
    assert served.keys().tolist() == [-6, 2**40]
    assert_same(served(served.keys()), trained.read_rows([-6, 2**40]))


def test_the_capacity_that_the_error_names_fits(tmp_path):
    old = train(make(40), range(3))
    count = len(old.tables["first"].keys())
    te.save(old, tmp_path)
    assert_refused(make(5, te.Vocabulary(2, evict=False)), tmp_path, ValueError, f"vocabulary_size of {count}\\.")


KINDS = [None, te.Hashed(), te.Hashed(1), te.Vocabulary()]


@pytest.mark.parametrize("saved", KINDS, ids=str)
def test_a_checkpoint_loads_only_into_the_same_kind_of_keys(saved, tmp_path):
    te.save(make(keys=saved), tmp_path)
    assert read_manifest(tmp_path)["version"] == (2 if saved else 1)
    te.load(make(keys=saved), tmp_path)
    for other in KINDS:
        if other != saved:
            assert_refused(make(keys=other), tmp_path, ValueError, "was saved with keys=")


def test_a_hashed_table_keeps_its_size(tmp_path):
    te.save(make(keys=te.Hashed()), tmp_path)
    assert_refused(make(15, te.Hashed()), tmp_path, ValueError, "shape")


@pytest.mark.parametrize("is_queued", [False, True])
def test_a_load_in_mid_step_is_refused(is_queued, tmp_path):
    te.save(module := train(make(), range(2)), tmp_path)
    if is_queued:
        module.enqueue(*twins.batch(twins.KEYS, 5))
    else:
        module(*twins.batch(twins.KEYS, 5))[0].sum().backward()
    assert_refused(module, tmp_path, RuntimeError, "queued batches" if is_queued else "gradients")
    with pytest.raises(RuntimeError, match="a load would give to other keys"):
        module.load_state_dict(module.state_dict())


def changed(place, value):
    def change(tensor):
        tensor = tensor.clone()
        tensor[place] = value(tensor) if callable(value) else value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "change", "match"),
    [
        ("vocabulary_keys", changed(0, lambda keys: keys[1]), "has the key .* twice"),
        ("vocabulary_keys", torch.Tensor.float, "must stay int64"),
        ("vocabulary_keys", lambda keys: keys[:-1], "size mismatch"),
        ("vocabulary_keys", torch.Tensor.tolist, "size mismatch"),
        ("vocabulary_last_seen", changed(0, -1), "at a time that has not been"),
        ("vocabulary_last_seen", changed(0, 99), "at a time that has not been"),
        ("vocabulary_waiting", changed((0, 1), 0), "count is out of range"),
        ("vocabulary_waiting", changed((0, 2), 2), "of no generation"),
        ("vocabulary_waiting", lambda waiting: waiting.repeat(2, 1), "twice"),
        ("vocabulary_seed", torch.neg, "seed or its clock"),
        ("vocabulary_clock", lambda clock: clock + 2**62, "seed or its clock"),
        ("vocabulary_clock", None, r"lacks \['vocabulary_clock'\]"),
        ("weight", None, r"lacks \['weight'\]"),
        ("weight", lambda weight: weight[:, :1], "size mismatch"),
    ],
)
def test_a_damaged_state_dict_changes_no_table(name, change, match):
    state, module = train(make(), range(3)).state_dict(), train(make(), range(5, 7))
    before, value = snapshot(module), state.pop(f"tables.third.{name}")
    if change:
        state[f"tables.third.{name}"] = change(value)
    with pytest.raises(RuntimeError, match=match):
        module.load_state_dict(state, strict=False)
    assert_same(snapshot(module), before)


def test_missing_and_unexpected_entries_are_reported():
    keyed, plain = (nn.Sequential(te.Embedding(4, 2, keys=keys)) for keys in (te.Vocabulary(), None))
    assert keyed.load_state_dict({}, strict=False).missing_keys == list(keyed.state_dict())
    with pytest.raises(RuntimeError, match="Unexpected key.*vocabulary_keys"):
        plain.load_state_dict(keyed.state_dict())
    with pytest.raises(RuntimeError, match="mean nothing without their keys"):
        keyed.load_state_dict(plain.state_dict())


def test_a_damaged_optimizer_state_changes_no_table():
    state, module = te.EmbeddingOptimizer(train(make(), range(3))).state_dict(), train(make(), range(5, 7))
    before = snapshot(module)
    state["state"][2]["vocabulary_keys"][:] = 1
    with pytest.raises(ValueError, match="has a key twice"):
        te.EmbeddingOptimizer(module).load_state_dict(state)
    assert_same(snapshot(module), before)


@pytest.mark.parametrize(
    "fields",
    [{"clock": 1}, {"clock": -1}, {"seed": 2**63}, {"seed": "1"}, {"keys": 999}, {"keys": 0}, {"shards": None}],
    ids=str,
)
def test_a_manifest_that_no_vocabulary_wrote_changes_nothing(fields, tmp_path):
    te.save(train(make(), range(3)), tmp_path)
    rewrite_manifest(tmp_path, lambda manifest: manifest["keys"]["tables.third.weight"][1].update(fields))
    assert_refused(train(make(), range(1)), tmp_path, ValueError, "damaged")


def test_a_checkpoint_with_a_key_twice_changes_nothing(tmp_path, monkeypatch):
    own_waiting = vocabularies.own_waiting
    monkeypatch.setattr(vocabularies, "own_waiting", lambda key_map: own_waiting(key_map).repeat(2, 0))
    te.save(train(make(), range(3)), tmp_path)
    assert_refused(train(make(), range(1)), tmp_path, ValueError, "has the key .* twice")


def test_a_flipped_bit_among_the_keys_changes_nothing(tmp_path):
    te.save(old := train(make(), range(3)), tmp_path)
    (file,) = tmp_path.glob("*/*.safetensors")
    data, keys = bytearray(file.read_bytes()), old.state_dict()["tables.third.vocabulary_keys"]
    data[data.index(keys.numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert_refused(train(make(), range(1)), tmp_path, ValueError, file.name)


def test_state_dicts_keep_each_keys_rows_while_training_goes_on():
    table = te.Embedding(2, 2, keys=te.Vocabulary(), optimizer=te.Adagrad(1.0))
    optimizer = te.EmbeddingOptimizer(table)
    table.write_rows([1, 2], [[1, 1], [2, 2]])
    table.write_rows([1, 2], [[3, 3], [4, 4]], "accumulators")
    model_state, optimizer_state = table.state_dict(), optimizer.state_dict()
    table(torch.tensor([3, 4])).sum().backward()
    optimizer.step()
    table.load_state_dict(model_state)
    optimizer.load_state_dict(optimizer_state)
    assert table.read_rows([1, 2]).tolist() == [[1, 1], [2, 2]]
    assert table.read_rows([1, 2], "accumulators").tolist() == [[3, 3], [4, 4]]


def test_a_state_dict_keeps_each_keys_row_in_a_table_with_no_rule():
    table = te.Embedding(1, 1, keys=te.Vocabulary())
    table.write_rows([1], [[1]])
    state = table.state_dict()
    table.write_rows([2], [[2]])
    table.load_state_dict(state)
    assert table.read_rows([1, 2]).tolist() == [[1], [0]]


def test_a_write_to_a_state_dict_raises_unless_it_is_loaded():
    table = te.Embedding(1, 1, keys=te.Vocabulary(), optimizer=te.Adagrad(1.0))
    optimizer = te.EmbeddingOptimizer(table)
    table.write_rows([1], [[1]])
    model_state, optimizer_state = table.state_dict(), optimizer.state_dict()
    model_state["weight"].fill_(5)
    optimizer_state["state"][0]["accumulators"].fill_(6)
    table.load_state_dict(model_state)
    optimizer.load_state_dict(optimizer_state)
    assert (table(torch.tensor([1])).item(), table.read_rows([1], "accumulators").item()) == (5, 6)
    table.state_dict()["weight"].fill_(7)
    with pytest.raises(RuntimeError, match="cannot reach table"):
        table(torch.tensor([1]))
    assert table(torch.tensor([1])).item() == 5
