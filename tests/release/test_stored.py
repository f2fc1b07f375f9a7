"""What the release stored opens whole, and trains on as it would have."""

import pytest
import torch

import torch_tpu_embed as te
from tests.release import models, stored
from tests.support.devices import Counters, run_child, sync


def _is_tensor(value):
    return isinstance(value, tuple)


def _assert_as_released(case, value):
    """Stored values are exact. Computed ones may differ by rounding, and a declaration may gain fields."""
    found, expected = stored.CASES[case].use(value), stored.expected(case)
    assert found.keys() == expected.keys()
    for stage, values in expected.items():
        assert found[stage].keys() >= values.keys() if case == "declarations" else found[stage].keys() == values.keys()
        for path, old in values.items():
            new = found[stage][path]
            if _is_tensor(old) and stage in ("outputs", "stepped"):
                assert new[:2] == old[:2], (stage, path)
                tolerance = 2**-7 if old[0] == "torch.bfloat16" else 1e-5
                assert new[2] == pytest.approx(old[2], rel=tolerance, abs=1e-6), (stage, path)
            else:
                assert new == old, (stage, path)


@pytest.mark.parametrize("case", stored.STATE_DICTS | stored.PICKLES)
def test_it_opens_and_resumes(case):
    _assert_as_released(case, stored.load(case))


@pytest.mark.xla
@pytest.mark.parametrize("case", ["xla", "xla_built"])
def test_a_module_from_xla_resumes_there(case):
    model = stored.load(case)
    assert {parameter.device.type for parameter in model.parameters()} == {"xla"}
    _assert_as_released(case, model)


@pytest.mark.parametrize("case", ["xla", "xla_built"])
def test_a_module_from_xla_resumes_on_the_cpu(case):
    model = stored.load(case, map_location="cpu")
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}
    _assert_as_released(case, model)


@pytest.mark.xla
def test_a_module_keeps_the_capacity_that_build_reserved():
    def compiles_for_a_larger_batch(embedding, samples):
        for ids_per_sample in (2, 4):
            counters, ids = Counters(), torch.randint(models.ROWS, (samples, ids_per_sample))
            outputs = embedding([ids, ids])
            sync()
            assert len(outputs[0]) == len(ids)
        return counters.compiles

    built, unbuilt = stored.load("xla_built"), models.two_tables(device="xla")
    # At one batch size, the second module would grow into the program that the first has compiled.
    assert (compiles_for_a_larger_batch(built, 512), compiles_for_a_larger_batch(unbuilt, 511)) == (0, 1)


@pytest.mark.xla
@pytest.mark.filterwarnings("ignore:This device has no SparseCore")
def test_a_sparsecore_module_resumes():
    embedding = stored.load("sparsecore")
    assert "backend='sparsecore'" in repr(embedding)
    _assert_as_released("sparsecore", embedding)


def _resume_on_a_mesh():
    import torch_xla.runtime as xr

    xr.use_spmd()
    embedding = stored.load("mesh")
    assert f"shards={stored.CHIPS}" in repr(embedding)
    _assert_as_released("mesh", embedding)


@pytest.mark.xla
@pytest.mark.exhaustive
def test_a_module_on_a_mesh_resumes():
    run_child(_resume_on_a_mesh, devices=stored.CHIPS)


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        ("tied_drop_ins", "rows", "bags"),
        ("tied_drop_ins", "plain_rows", "plain_bags"),
        ("converted", "rows", "tied"),
        ("converted_with_no_rule", "rows", "tied"),
    ],
)
def test_tied_tables_are_still_one(case, first, second):
    embeddings = stored.load(case).embeddings
    embeddings[first].load_state_dict({"weight": torch.full((models.ROWS, models.DIM), 2.0)})
    assert embeddings[second].state_dict()["weight"].eq(2).all()


def test_sparse_tables_are_still_sparse_and_tied():
    model, optimizer = stored.load("sparse")
    assert len(te.table_parameters(model)) == 3 and model.head.weight is model.tied.weight
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


def test_a_converted_subclass_is_still_the_users():
    subclass = stored.load("converted").embeddings.subclass
    assert isinstance(subclass, models.Scaled) and subclass.scale == 1.5


def test_features_that_shared_a_table_config_still_do():
    features = stored.load("declarations")["features"]
    assert features["pair"].left.table is features["ordered"]["z"].table


def test_a_callable_rate_is_still_called(monkeypatch):
    def stopped():
        return 0.0

    monkeypatch.setattr(models, "rate", stopped)
    found = stored.CASES["callable_rate"].use(stored.load("callable_rate"))
    changed = {path for path, value in found["stored"].items() if found["stepped"][path] != value}
    assert "['state_dict']['embeddings.many.tables.fixed.weight']" in changed
    assert "['state_dict']['embeddings.many.tables.called.weight']" not in changed
    assert "['state_dict']['embeddings.one.weight']" not in changed


def test_every_fixture_belongs_to_a_case():
    names = {f"{case}{suffix}" for case in stored.CASES for suffix in (".pt", ".expected.pt")}
    assert {path.name for path in stored.FIXTURES.glob("*.pt")} == names
