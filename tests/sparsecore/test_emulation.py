"""The backend through its emulation, against TensorFlow's numbers and the plain backend's."""

import copy
import math
import re
import warnings
from pathlib import Path

import pytest
import torch

import torch_tpu_embed as te
from tests.sparsecore import support
from tests.sparsecore.support import compare, make_batch, make_model, one_step
from tests.support import golden
from tests.support.devices import Counters, run_child, sync
from torch_tpu_embed._core import transfer
from torch_tpu_embed._modules.tpu_embedding import collection_of
from torch_tpu_embed._xla import sparsecore

pytestmark = [pytest.mark.xla, pytest.mark.filterwarnings(support.QUIET)]

ON_CORES = {"device": "xla", "backend": "sparsecore"}
TRAININGS = [case for case in golden.TRAININGS if case["optimizer"]["type"] in ("SGD", "Adagrad")]


def name_of(case):
    return case["name"]


def every_third(cases):
    return [pytest.param(case, marks=[pytest.mark.exhaustive] if i % 3 else []) for i, case in enumerate(cases)]


@pytest.mark.parametrize("case", every_third(golden.LOOKUPS), ids=name_of)
def test_lookup_equals_tensorflow(case):
    golden.check_lookup(case, te.SGD(), **ON_CORES)


@pytest.mark.parametrize(("way", "generation"), [("autograd", "v5p"), ("queue", "v6e")])
@pytest.mark.parametrize("case", every_third(TRAININGS), ids=name_of)
def test_training_equals_tensorflow(case, way, generation):
    with sparsecore.compiling_for(generation):
        golden.check_training(case, way, **ON_CORES)


@pytest.mark.parametrize("rule", support.RULES, ids=range(len(support.RULES)))
def test_rules_equal_the_plain_backend(rule):
    compare(one_step, rule)


@pytest.mark.parametrize("step", support.AWKWARD_STEPS)
def test_awkward_steps_equal_the_plain_backend(step):
    compare(step, support.RULES[-1])


@pytest.mark.parametrize("dim", [1, 50, 136])
def test_any_width_works_in_many_blocks(dim, monkeypatch):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 1)
    compare(one_step, model={"dim": dim}, steps=1)


def split_step(model, optimizer, seed):
    return one_step(model, optimizer, seed, samples=[60, 60, 3][seed % 3])


def test_a_batch_over_the_limit_is_split_and_steps_each_row_once():
    with support.small_hardware(distinct=16):
        compare(split_step, support.RULES[-1], steps=3)
        model = make_model(te.SGD(), **ON_CORES)
    split_step(model, te.EmbeddingOptimizer(model), 0)
    assert min(collection_of(model).table_set.stacks[0]._pass_counts.values()) > 2


def test_a_non_finite_gradient_reaches_only_its_rows():
    model = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(9, 3, name="t")), te.Adagrad(), **ON_CORES)
    model.enqueue(torch.tensor([4, 0, 8]))
    model.dequeue()
    model.apply_gradients(torch.tensor([[math.inf], [1.0], [1.0]]).repeat(1, 3).to("xla"))
    assert model.state_dict()["tables.t.weight"].isfinite().all(1).tolist() == [row != 4 for row in range(9)]
    assert model(te.Ragged.from_lists([[4], [], [0]])).cpu().isfinite().all(1).tolist() == [False, True, True]


def test_weight_can_be_read_and_written():
    model, plain = make_model(te.Adagrad(), **ON_CORES), make_model(te.Adagrad())
    for one in (model, plain):
        one.tables["small"].weight.data[1:3].fill_(7.0)
    for name in support.SIZES:
        assert torch.equal(model.tables[name].weight.detach().cpu(), plain.tables[name].weight.detach())
    support.assert_same_state(copy.deepcopy(model), plain)


def test_a_module_made_on_the_meta_device_trains():
    model = make_model(te.Adagrad(0.1), device="meta", backend="sparsecore")
    model.build(13, max_ids_per_sample=4)
    assert model.state_dict()["tables.big.weight"].is_meta
    model.to_empty(device="xla")
    plain = make_model(te.Adagrad(0.1))
    for one in (model, plain):
        one_step(one, te.EmbeddingOptimizer(one), 0)
    support.assert_same_state(model, plain)


def check_compiles_stop(**placement):
    model = make_model(te.Adagrad(0.1), backend="sparsecore", **placement)
    optimizer = te.EmbeddingOptimizer(model)
    model.build(13, max_ids_per_sample=9)
    for seed in range(12):
        if seed == 3:
            counters = Counters()
        for group, rate in zip(optimizer.param_groups, [(0.1, 0.2, 0.3), (1.0, 0.0, 0.0), (0.5,) * 3][seed % 3]):
            group["lr"] = rate
        one_step(model, optimizer, seed, longest=seed % 10)
        sync()
    assert (counters.compiles, counters.executions, counters.fallbacks) == (0, 3 * (3 + 2 + 1), [])  # a graph per rate


def test_compiles_stop_whatever_the_bags_and_rates():
    check_compiles_stop()


def test_limits_only_grow():
    model, counts = make_model(te.SGD(), **ON_CORES), []
    for longest in (1, 1, 200, 1, 200, 30):
        counters = Counters()
        with torch.no_grad():
            outputs = model(*make_batch(longest, longest=longest))
        sync()
        counts.append(counters.compiles)
        assert outputs["big"].shape == (13, 10)
    assert counts[1:] == [0, 1, 0, 0, 0]


def check_resume(folder, **placement):
    """A step on each of four backends in turn, with a checkpoint between them, equals four on one."""
    cores = {"backend": "sparsecore", **placement}
    reference = make_model(te.Adagrad(0.1))
    for seed, where in enumerate([{}, cores, {"device": "xla", **placement}, cores, {}]):
        model = make_model(te.Adagrad(0.1), **where)
        if seed:
            te.load(model, folder)
        for one in (model, reference):
            one_step(one, te.EmbeddingOptimizer(one), seed)
        te.save(model, folder)
        support.assert_same_state(model, reference)


def test_checkpoints_move_between_backends(tmp_path):
    check_resume(tmp_path)


def on_four_devices(lookups, steps, folder):
    mesh = support.mesh_of_all_devices()
    for case in golden.LOOKUPS[::lookups]:
        golden.check_lookup(case, te.SGD(), mesh=mesh, **ON_CORES)
    for index, case in enumerate(TRAININGS[::steps]):
        with sparsecore.compiling_for(["v5p", "v6e"][index % 2]):
            golden.check_training(case, ["autograd", "queue"][index // 2 % 2], mesh=mesh, **ON_CORES)
    for step in support.AWKWARD_STEPS[::steps]:
        compare(step, support.RULES[-1], mesh=mesh)
    with support.small_hardware(distinct=8):
        compare(lambda *arguments: one_step(*arguments, samples=200), steps=1, mesh=mesh)
    check_compiles_stop(mesh=mesh)
    check_resume(folder, mesh=mesh)
    sparsecore.self_check(torch.device("xla"))
    with pytest.raises(ValueError, match="this one has 4 and the tables are on 1"):
        make_model(te.SGD(), **ON_CORES)
    with pytest.raises(ValueError, match="device ids ascend"):
        make_model(te.SGD(), mesh=support.mesh_of_all_devices([0, 2, 1, 3]), **ON_CORES)


@pytest.mark.parametrize("strides", [(23, 7), pytest.param((1, 1), marks=pytest.mark.exhaustive)], ids=["some", "all"])
def test_four_devices(strides, tmp_path):
    run_child(on_four_devices, *strides, str(tmp_path), devices=4)


def train_and_list_copies(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = make_model(te.Adagrad(0.1), 16, {"big": 100_000, "small": 5, "third": 40}, **ON_CORES)
        make_model(te.SGD(), **ON_CORES)
    assert ["is emulated" in str(warning.message) for warning in caught].count(True) == 1
    optimizer = te.EmbeddingOptimizer(model)
    for step in (one_step, support.several_backwards, support.different_rates):
        step(model, optimizer, 0)
        sync()
    size = collection_of(model).table_set.stacks[0].store.tensors()[0].numel()
    programs = [path.read_text() for path in Path(folder).glob("*cpu_after_optimizations.txt")]
    assert sum(" sort(" in program for program in programs) == 4  # different rates take two
    for shape in re.findall(r"= f32\[([\d,]+)\]\S* copy\(", "\n".join(programs)):
        assert math.prod(map(int, shape.split(","))) < size


def test_the_emulation_says_so_once_and_copies_no_table(tmp_path):
    run_child(train_and_list_copies, str(tmp_path), XLA_FLAGS=f"--xla_dump_to={tmp_path}")
