"""Copies from a signal handler, which runs between two instructions of whatever its thread was doing."""

import functools
import itertools
import math
import signal
from unittest import mock

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.moments import support
from tests.moments.support import COPIES, Model, Run, at_event, counts, event_numbers
from torch_tpu_embed._checkpoint.folder import Folder

ADVICE = "set a flag there, and save after the step"
GRIDS = pytest.mark.parametrize("is_exhaustive", [False, pytest.param(True, marks=pytest.mark.exhaustive)])


def results_in_a_handler(work, handle, is_exhaustive):
    """For each function entry of `work`, what `handle` returned there, or None if it refused."""
    results = []

    def handler():
        try:
            results.append(handle())
        except RuntimeError as error:
            assert ADVICE in str(error)
            results.append(None)

    work()
    for number in event_numbers(work, is_exhaustive):
        with at_event(number, handler):
            work()
        while results:
            yield results.pop()


@GRIDS
@pytest.mark.parametrize("take_copy", [support.save, support.unconvert, support.state_dict, support.read_rows])
def test_a_copy_during_training_is_of_one_moment_or_raises(take_copy, is_exhaustive):
    run = Run(steps=8)
    checks = list(results_in_a_handler(run.step, functools.partial(take_copy, run), is_exhaustive))
    assert None in checks and any(checks)
    for check in filter(None, checks):
        check()
    support.assert_one_moment(run.model)


@GRIDS
@pytest.mark.parametrize("make", [Model, functools.partial(nn.Linear, 2, 2)], ids=["tables", "no tables"])
def test_a_save_during_a_save_raises_and_the_outer_one_finishes(make, is_exhaustive, tmp_path):
    model, outcomes = make(), []
    inner, outer = (functools.partial(te.save, model, tmp_path, extra) for extra in ("inner", "outer"))
    for outcome in results_in_a_handler(outer, lambda: inner() or "returned", is_exhaustive):
        outcomes.append(outcome)
        assert te.load(make(), tmp_path) in ("outer", outcome and "inner")
    assert outcomes.count(None) > 0.9 * len(outcomes)  # The others came before or after the outer one.


@GRIDS
@pytest.mark.parametrize("make", [Model, functools.partial(nn.Linear, 2, 2)], ids=["tables", "no tables"])
def test_a_save_during_a_load_is_of_the_old_model_or_raises(make, is_exhaustive, tmp_path):
    def values(model):
        return {name: value.tolist() for name, value in model.state_dict().items()}

    model, sources = make(), [Run(seed, steps=seed).model if make is Model else make() for seed in (1, 2)]
    for number, source in enumerate(sources):
        te.save(source, tmp_path / str(number))
    numbers = itertools.cycle("01")
    save = functools.partial(te.save, model, tmp_path / "saved")
    for has_saved in results_in_a_handler(
        lambda: te.load(model, tmp_path / next(numbers)), lambda: save() or True, is_exhaustive
    ):
        if has_saved:
            te.load(loaded := make(), tmp_path / "saved")
            assert values(loaded) in map(values, sources)


@pytest.mark.parametrize("take_copy", COPIES)
def test_every_copy_raises_in_a_real_handler_that_interrupts_a_step(take_copy):
    run, errors = Run(steps=1), []

    def handler(*_):
        with pytest.raises(RuntimeError, match=ADVICE) as error:
            take_copy(run)
        errors.append(error)

    run.optimizer._dense.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        run.step()
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert errors and counts(run.model.dense) == {2}
    take_copy(run)()


def test_a_refused_save_leaves_the_folder_as_it_was(tmp_path):
    te.save((run := Run(steps=1)).model, tmp_path / "old")
    before = sorted(tmp_path.rglob("*"))

    def hook(*_):
        for name in ("old", "new"):
            with pytest.raises(RuntimeError, match=ADVICE):
                te.save(run.model, tmp_path / name)

    run.optimizer._dense.register_step_pre_hook(hook)
    run.step()
    assert sorted(tmp_path.rglob("*")) == before


def test_a_save_is_refused_while_a_load_opens_its_folder(tmp_path):
    te.save(Run(steps=2).model, tmp_path)
    model = Model()

    def save(_):
        with pytest.raises(RuntimeError, match=ADVICE):
            te.save(model, tmp_path)

    with mock.patch.object(Folder, "check", save):
        te.load(model, tmp_path)
    assert counts(model.dense) == {2}


def test_the_dense_optimizers_hooks_may_evaluate_clip_and_use_other_models():
    run, other, seen = Run(), Run(steps=1), []

    def hook(*_):
        with torch.no_grad():
            run.model.keyed([keys] * 2)
        seen.append(te.clip_grad_norm_(run.model, math.inf))
        other.step()

    keys = other.table.keys()
    run.optimizer._dense.register_step_pre_hook(hook)
    run.step()
    assert seen[0] > 0 and counts(other.model.dense) == {2}
    support.assert_one_moment(run.model)


def test_the_dense_optimizers_hooks_may_run_a_backward(device):
    model = nn.Sequential(te.Embedding(4, 1, optimizer=te.SGD(), device=device), nn.Linear(1, 1, device=device))
    dense = torch.optim.SGD(model[1].parameters())
    optimizer = te.EmbeddingOptimizer(model, dense=dense)
    dense.register_step_pre_hook(lambda *_: model(torch.tensor([1])).sum().backward())
    optimizer.step()
    assert model[1].bias.grad.item() == 1 and torch.autograd.is_multithreading_enabled()


def test_the_dense_optimizers_state_dict_hooks_may_evaluate():
    run, seen = Run(steps=1), []
    keys = run.table.keys()
    run.model.eval()
    run.optimizer._dense.register_state_dict_pre_hook(lambda _: seen.append(run.model.keyed([keys] * 2)[0]))
    run.optimizer.state_dict()
    assert torch.equal(seen[0][:, 0], keys.float())


def two_tables(value, rule):
    tables = [te.TableConfig(4, 1, torch.full((4, 1), value), rule, name=name) for name in "ab"]
    return te.TPUEmbedding([te.FeatureConfig(table) for table in tables])


@pytest.mark.parametrize("rule", [te.SGD(), None])
def test_a_tables_load_hook_runs_once_and_may_read_it(rule):
    def add_old_rows(table, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"] + table.read_rows(range(4))

    embedding = two_tables(1.0, rule)
    embedding.tables["b"].register_load_state_dict_pre_hook(add_old_rows)
    for wanted in (11, 21):
        embedding.load_state_dict(two_tables(10.0, rule).state_dict())
        assert [counts(weight) for weight in embedding.state_dict().values()] == [{10}, {wanted}]


@pytest.mark.parametrize("rule", [te.SGD(), None])
@pytest.mark.parametrize(
    "hook",
    [
        mock.Mock(side_effect=RuntimeError("wrong version")),
        lambda *arguments: arguments[-1].append("wrong version"),
        lambda _, state, prefix, *rest: state.update({prefix + "weight": torch.ones(2, 1)}),
    ],
    ids=["raises", "reports", "spoils"],
)
def test_a_load_that_one_tables_hook_fails_changes_no_table(rule, hook):
    embedding = two_tables(1.0, rule)
    embedding.tables["b"].register_load_state_dict_pre_hook(hook)
    with pytest.raises(RuntimeError, match=r"wrong version|tables\.b\.weight"):
        embedding.load_state_dict(two_tables(10.0, rule).state_dict())
    assert counts(*embedding.state_dict().values()) == {1}


def test_the_optimizers_own_hooks_may_save(tmp_path):
    run = Run()
    run.optimizer.register_step_post_hook(lambda *_: te.save(run.model, tmp_path))
    run.step()
    te.load(loaded := Model(), tmp_path)
    assert counts(loaded.dense) == {1}


def test_a_models_hooks_may_use_its_tables_during_a_save_and_a_load(tmp_path):
    class Marked(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = te.Embedding(4, 1, optimizer=te.SGD(), keys=te.Vocabulary())

        def get_extra_state(self):
            return self.table.keys().tolist()

        def set_extra_state(self, keys):
            self.table.write_rows([100], [[float(len(keys))]])

    source, target = Marked(), Marked()
    source.table(torch.tensor([1, 2]))
    te.save(source, tmp_path)
    te.load(target, tmp_path)
    assert target.table.keys().tolist() == [1, 2, 100] and target.table.read_rows([100]).item() == 2
