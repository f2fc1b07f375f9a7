"""`warm_start`, against `load` and against a run that was never interrupted."""

import ast
import copy
import re

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.checkpoint import test_format_1
from tests.checkpoint.support import Model, Run, assert_same, snapshot
from tests.checkpoint.test_describe import data_files, flip_last_bit
from tests.distributed.twins import values
from tests.support.devices import sync

RULE = te.Adagrad(0.1)


def without_rates(state):
    return {key: value for key, value in state.items() if not key.endswith("/lr")}


def embedding(sizes, rule=RULE, seed=0, dtype=torch.float32, **placement):
    tables = [te.TableConfig(size, 4, values(size, 4, seed), name=name, dtype=dtype) for name, size in sizes.items()]
    return te.TPUEmbedding({table.name: te.FeatureConfig(table) for table in tables}, rule, **placement)


def step(model, ids=(0, 5, 36, 5)):
    """Trains the table "items" alone."""
    optimizer = te.EmbeddingOptimizer(model)
    model(dict.fromkeys(model.tables) | {"items": torch.tensor(ids)})["items"].sin().sum().backward()
    optimizer.step()
    sync(next(model.parameters()).device)
    return model


def fields(model, name="items"):
    whole = {"weight": model.state_dict()[f"tables.{name}.weight"], **model.slots(name)}
    return {field: one.cpu().clone() for field, one in whole.items()}


def first(fields, rows):
    return {name: one[:rows] for name, one in fields.items()}


def test_an_unchanged_model_gets_what_load_gives_and_keeps_its_rates(tmp_path):
    Run(Model()).train(3).save(tmp_path)
    loaded, warm = Model(seed=1), Model(seed=2)
    rates = {key: value for key, value in snapshot(warm).items() if key.endswith("/lr")}
    te.load(loaded, tmp_path)
    assert te.warm_start(warm, tmp_path) == dict.fromkeys(warm.state_dict(), "loaded")
    assert_same(snapshot(warm), snapshot(loaded) | rates)


def test_format_1_loads_with_its_extra_state():
    loaded, warm = test_format_1.make_model(), test_format_1.make_model()
    te.load(loaded, test_format_1.FIXTURE)
    assert set(te.warm_start(warm, test_format_1.FIXTURE).values()) == {"loaded"}
    assert_same(without_rates(snapshot(warm)), without_rates(snapshot(loaded)))
    notes = [[one.notes for one in model.modules() if isinstance(one, test_format_1.Notes)] for model in (warm, loaded)]
    assert notes[0][0] is not None and repr(notes[0]) == repr(notes[1])


@pytest.mark.parametrize("rule", [te.RowwiseAdagrad(0.1), te.Adam(0.1, bias_correction=True)], ids=["rowwise", "adam"])
def test_a_grown_table_steps_on_as_if_never_interrupted(tmp_path, device, rule):
    old = step(step(embedding({"items": 37, "gone": 3}, rule, device=device)))
    te.save(old, tmp_path)
    new = embedding({"added": 5, "items": 90}, rule, seed=1, device=device)
    expected, added = fields(new), fields(new, "added")
    report = te.warm_start(new, tmp_path)
    assert report == {"tables.items.weight": "grown", "tables.added.weight": "new", "tables.gone.weight": "unused"}
    for name, one in fields(old).items():
        expected[name][:37] = one
    assert_same((fields(new), fields(new, "added")), (expected, added))
    assert_same(first(fields(step(new)), 37), fields(step(old)))


@pytest.mark.parametrize("old_rule", [None, te.RowwiseAdagrad(0.1)], ids=["none", "rowwise"])
def test_another_rule_starts_all_slots_afresh_and_another_dtype_is_cast(tmp_path, old_rule):
    old = embedding({"items": 37}, old_rule)
    te.save(old, tmp_path)
    new = step(embedding({"items": 90}, seed=1, dtype=torch.bfloat16), (1, 38, 89))
    weight = fields(new)["weight"]
    assert te.warm_start(new, tmp_path) == {"tables.items.weight": "weights only"}
    weight[:37] = fields(old)["weight"]
    assert_same(fields(new), {"weight": weight, "accumulators": torch.full((90, 4), 0.1)})


@pytest.mark.parametrize("kind", [te.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("rows", [3, 130])
def test_a_table_that_is_a_parameter_grows_with_the_layer_that_is_tied_to_it(tmp_path, device, kind, rows):
    def make(rows, dtype):
        model = nn.Sequential(nn.Linear(4, rows, bias=False), kind(rows, 4), nn.Linear(4, 1)).to(device, dtype)
        model[0].weight = model[1].weight
        return model

    old, new = make(rows, torch.float32), make(200, torch.bfloat16)
    te.save(old, tmp_path)
    expected = {key: one.bfloat16() for key, one in snapshot(old).items()}
    expected["0.weight"] = expected["1.weight"] = torch.cat([expected["1.weight"], snapshot(new)["1.weight"][rows:]])
    assert list(te.warm_start(new, tmp_path).values()) == ["grown", "grown", "loaded", "loaded"]
    assert_same(snapshot(new), expected)


def test_rename_takes_the_longest_prefix_that_ends_at_a_dot(tmp_path):
    old = nn.ModuleDict({"old": embedding({"item": 3, "items": 4, "user": 5}), "head": nn.Linear(4, 1)})
    te.save(old, tmp_path)
    new = nn.ModuleDict({"new": embedding({"movie": 3, "items": 4}, seed=1), "head": nn.Linear(8, 1)})
    rename = {"old.": "new", "old.tables.item": "new.tables.movie", "head.weight": "narrow"}
    assert te.warm_start(new, tmp_path, rename=rename) == {
        "new.tables.items.weight": "loaded",
        "new.tables.movie.weight": "loaded",
        "head.weight": "new",
        "head.bias": "loaded",
        "old.tables.user.weight": "unused",
        "narrow": "unused",
    }
    assert_same(fields(new.new, "movie"), fields(old.old, "item"))
    assert te.warm_start(nn.Linear(4, 1), tmp_path, rename={"head": ""})["weight"] == "loaded"
    assert te.warm_start(nn.Sequential(old), tmp_path, rename={"": "0"})["0.head.bias"] == "loaded"


def test_a_new_feature_cannot_give_a_nameless_table_the_rows_of_another(tmp_path):
    def make(*names):
        return te.TPUEmbedding({name: te.FeatureConfig(te.TableConfig(9, 4)) for name in names}, RULE)

    old, new = make("item", "user"), make("age", "item", "user")
    te.save(old, tmp_path)
    rename = {"tables.table_0": "tables.table_1", "tables.table_1": "tables.table_2"}
    with pytest.raises(ValueError, match=f"Pass rename={rename}"):
        te.warm_start(new, tmp_path)
    assert te.warm_start(new, tmp_path, rename=rename)["tables.table_0.weight"] == "new"
    assert_same(fields(new, "table_2"), fields(old, "table_1"))


@pytest.mark.parametrize("names", ["c", "ab", "cd", "abc"])
def test_the_rename_that_is_offered_keeps_each_features_rows(tmp_path, names):
    def nameless(names):
        return te.TPUEmbedding({name: te.FeatureConfig(te.TableConfig(5, 2)) for name in names}, RULE)

    old, new, ids = nameless("bc"), nameless(names), torch.arange(5)
    te.save(old, tmp_path)
    expected = new(dict.fromkeys(names, ids)) | old(dict.fromkeys("bc", ids))
    with pytest.raises(ValueError, match="tables have no names") as refusal:
        te.warm_start(new, tmp_path)
    te.warm_start(new, tmp_path, rename=ast.literal_eval(re.search("rename=({.*})", str(refusal.value))[1]))
    assert_same(new(dict.fromkeys(names, ids)), {name: expected[name] for name in names})


def test_a_vocabulary_grows_and_keeps_its_keys(tmp_path):
    def make(rows, **options):
        return te.Embedding(rows, 4, keys=te.Vocabulary(), **options)

    old, keys = make(5, optimizer=RULE), torch.tensor([2**62, -1, 7])
    optimizer = te.EmbeddingOptimizer(old)
    old(keys).sin().sum().backward()
    optimizer.step()
    te.save(old, tmp_path)
    for new, outcome, names in [
        (make(40, optimizer=RULE), "grown", ["weight", "accumulators"]),
        (make(4, optimizer=RULE), "loaded", ["weight", "accumulators"]),
        (make(40, dtype=torch.float64), "weights only", ["weight"]),
    ]:
        assert te.warm_start(new, tmp_path) == {"weight": outcome} and torch.equal(new.keys(), old.keys())
        for name in names:
            assert_same(new.read_rows(keys, name).float(), old.read_rows(keys, name))


def parts(**changes):
    modules = {
        "movies": te.Embedding(37, 4, optimizer=RULE),
        "hashed": te.Embedding(9, 4, optimizer=RULE, keys=te.Hashed()),
        "stock": nn.Embedding(9, 4),
        "head": nn.Linear(4, 2),
    }
    return nn.ModuleDict(modules | changes)


@pytest.mark.parametrize(
    ("changes", "rename", "message"),
    [
        ({"movies": te.Embedding(36, 4, optimizer=RULE)}, None, r"shape \[37, 4\], but has shape \[36, 4\]"),
        ({"movies": te.Embedding(40, 5, optimizer=RULE)}, None, r"has shape \[40, 5\].* rename="),
        ({"stock": nn.Embedding(8, 4)}, None, r"has shape \[8, 4\]"),
        ({"head": nn.Linear(4, 3)}, None, r"'head.weight' was saved with shape \[2, 4\]"),
        ({"movies": te.Embedding(37, 4, keys=te.Vocabulary())}, None, "saved with keys=None"),
        ({"hashed": te.Embedding(9, 4, keys=te.Hashed(1))}, None, r"saved with keys=Hashed\(seed=0\)"),
        ({"hashed": nn.Embedding(9, 4)}, None, "but has keys=None"),
        ({"hashed": te.Embedding(10, 4, keys=te.Hashed())}, None, "other rows"),
        ({"hashed": te.Embedding(10, 4, keys=te.Hashed(), optimizer=RULE)}, None, "other rows"),
        ({}, {"": "other"}, "no key matches"),
        ({}, {"movie": "x"}, "'movie', which begins none"),
        ({}, {"stock": "movies"}, "makes both"),
        ({}, {"stock": None}, "dict from str to str"),
    ],
)
def test_a_refused_checkpoint_leaves_the_model_as_it_was(tmp_path, changes, rename, message):
    te.save(parts(), tmp_path)
    model = parts(**changes)
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=message):
        te.warm_start(model, tmp_path, rename=rename)
    assert_same(snapshot(model), before)


@pytest.mark.parametrize(
    ("saved", "dtype", "fits", "overflows"),
    [
        (torch.float32, torch.float16, torch.inf, -1e6),
        (torch.float64, torch.float32, 1e38, 1e39),
        (torch.float32, torch.float8_e4m3fn, 448, 1000.0),
        (torch.int64, torch.float16, 2048, 70_000),
        (torch.int64, torch.int32, -(2**31), 2**31),
        (torch.int8, torch.uint8, 127, -1),
        (torch.uint64, torch.int64, 2**63 - 1, 2**63),
    ],
)
def test_a_value_that_the_new_dtype_cannot_hold_is_refused(tmp_path, saved, dtype, fits, overflows):
    def make(last, dtype):
        model = nn.Linear(1, 1)
        model.register_buffer("totals", torch.tensor([0] * 2000 + [last], dtype=dtype))
        return model

    te.save(make(overflows, saved), tmp_path)
    model = make(1, dtype)
    weight = model.weight.item()
    with pytest.raises(ValueError, match=f"holds {re.escape(str(overflows))} for 'totals', which {dtype} cannot"):
        te.warm_start(model, tmp_path)
    assert (model.weight.item(), model.totals[-1].item()) == (weight, 1)
    te.save(make(fits, saved), tmp_path)
    te.warm_start(model, tmp_path)
    assert model.totals[-1].item() == torch.tensor(fits, dtype=dtype).item()


@pytest.mark.parametrize("keys", [None, te.Vocabulary()], ids=["rows", "vocabulary"])
def test_a_row_that_the_new_dtype_cannot_hold_is_refused(tmp_path, keys):
    old = te.Embedding(5, 2, optimizer=RULE, keys=keys)
    old.write_rows([4], [[0, 1e6]])
    te.save(old, tmp_path)
    with pytest.raises(ValueError, match=r"holds 1000000\.0 for 'weight'"):
        te.warm_start(te.Embedding(9, 2, keys=keys, dtype=torch.float16), tmp_path)


def test_damage_in_any_file_leaves_the_model_as_it_was(tmp_path):
    te.save(step(embedding({"items": 137})), tmp_path)
    model = embedding({"items": 200}, seed=1)
    before = copy.deepcopy(fields(model))
    for file in data_files(tmp_path):
        flip_last_bit(file)
        with pytest.raises(ValueError, match=f"{file.name} does not match its checksum"):
            te.warm_start(model, tmp_path)
        flip_last_bit(file)
    assert_same(fields(model), before)
