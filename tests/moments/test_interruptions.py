"""Ctrl-C at each function entry of a load, a warm start, a lookup, a row write, a reset, a step and a `take`."""

import concurrent.futures
import contextlib
import copy
import functools
import itertools
import pickle
from unittest import mock

import pytest
import torch
from tqdm import tqdm

import torch_tpu_embed as te
from tests.moments import support
from tests.moments.support import DIM, ENDS, Run, at_event, counts, event_numbers, interrupt
from torch_tpu_embed import _torch_compat
from torch_tpu_embed._checkpoint.chunks import ChunkReader
from torch_tpu_embed._core.table_rows import TableRows

pytestmark = [
    pytest.mark.filterwarnings("ignore:The last update of"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),  # Ctrl-C in a finalizer
]


@pytest.fixture(
    params=[
        pytest.param((False, ("call",)), id="sampled"),
        pytest.param((True, ("call",)), id="every entry", marks=pytest.mark.exhaustive),
        # Python also looks for signals after each call of a C function.
        pytest.param((True, ("c_return",)), id="after every C call", marks=pytest.mark.exhaustive),
    ]
)
def interrupted(request):
    """`interrupted(make, work)` gives one `make()` after another, each with `work` of it cut short at a later point."""
    is_exhaustive, events = request.param

    def each(make, work):
        work(make())  # Nothing is imported or compiled after this.
        numbers = event_numbers(functools.partial(work, make()), is_exhaustive, events)
        assert len(numbers) > 10
        for number in itertools.count() if is_exhaustive else numbers:
            subject, error = make(), None
            try:
                with at_event(number, interrupt, events) as entered:
                    work(subject)
            except BaseException as caught:  # It lives on, as it would in a `finally`, and keeps its frames alive.
                error = caught
            assert error is None or is_from_ctrl_c(error), repr(error)
            yield subject
            torch.set_grad_enabled(True)  # torch's own `no_grad` may have been cut short.
            del error
            assert torch.is_grad_enabled(), "A context exited only when its traceback was freed."
            tqdm._instances.clear()  # pytest keeps half-made bars alive, and each new one would visit them all.
            if is_exhaustive and len(entered) <= number:
                return

    return each


def is_from_ctrl_c(error):
    return error is not None and (isinstance(error, KeyboardInterrupt) or is_from_ctrl_c(error.__context__))


def on_another_thread(work):
    """It would hang if the interruption had left a lock held."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    try:
        return pool.submit(work).result(timeout=60)
    finally:
        pool.shutdown(wait=False)


def assert_usable(run):
    support.assert_keys_have_own_rows(on_another_thread(lambda: copy.deepcopy(run.model)))
    for _ in range(4):  # enough to evict every key
        run.step()
    support.assert_keys_have_own_rows(run.model)
    assert len(run.table.keys()) == support.CAPACITY


@functools.cache
def _trained(seed, min_count):
    return Run(seed, steps=12, min_count=min_count)


def trained(seed=0, min_count=1):
    run = copy.deepcopy(_trained(seed, min_count))
    run.tracker = run.table.track_changes()
    return run


def contents(module):
    return {name: value.tolist() for name, value in module.state_dict().items()}


@pytest.mark.parametrize("load", [te.load, te.warm_start])
def test_a_load_leaves_the_old_model_the_new_one_or_an_error(interrupted, load, tmp_path):
    new = Run(seed=1, steps=7).model
    te.save(new, source := tmp_path / "source")
    wanted, marked = [contents(trained().model), contents(new)], 0
    for run in interrupted(trained, lambda run: load(run.model, source)):
        try:
            found = on_another_thread(functools.partial(contents, run.model))
        except RuntimeError as error:
            assert "partly loaded" in str(error)
            marked += 1
            for use in (run.step, functools.partial(te.save, run.model, source)):  # as a `finally` would
                with pytest.raises(RuntimeError, match="partly loaded"):
                    use()
            run.optimizer.zero_grad()
            load(run.model, source)
            found = contents(run.model)
        assert found in wanted
        support.assert_one_moment(run.model)
    assert marked


def test_a_state_dict_loads_into_each_module_whole_or_marks_it(interrupted):
    old, new = trained(), trained()
    new.step()  # Some keys stay, and keep their slots.
    state = copy.deepcopy(new.model.state_dict())
    uninterrupted = trained()
    uninterrupted.model.load_state_dict(state)
    for run in interrupted(trained, lambda run: run.model.load_state_dict(state)):
        for table, *wanted in zip(*((one.model.keyed, *one.model.counters) for one in (run, old, new))):
            try:
                assert contents(table) in map(contents, wanted)
            except RuntimeError as error:
                assert "partly loaded" in str(error)
        run.model.load_state_dict(state)
        assert contents(run.model) == contents(new.model)
        assert torch.equal(run.model.keyed.slots("a")["memory"], uninterrupted.model.keyed.slots("a")["memory"])


def test_an_optimizers_state_loads_whole_or_marks_the_tables(interrupted):
    state = trained().optimizer.state_dict()
    state["state"][0]["memory"] += 0.5
    wanted = [trained().model.keyed.slots("a")["memory"].tolist(), state["state"][0]["memory"].tolist()]
    for run in interrupted(trained, lambda run: run.optimizer.load_state_dict(state)):
        try:
            assert run.model.keyed.slots("a")["memory"].tolist() in wanted
        except RuntimeError as error:
            assert "partly loaded" in str(error)
        run.optimizer.load_state_dict(state)
        assert run.model.keyed.slots("a")["memory"].tolist() == wanted[1]


@pytest.mark.parametrize("min_count", [1, 2])
def test_a_lookup_leaves_each_key_its_own_row(interrupted, min_count):
    keys = torch.arange(50, 70).repeat(2)[:33]
    for run in interrupted(functools.partial(trained, 0, min_count), lambda run: run.model.keyed([keys, keys])):
        changed = set(run.table.keys().tolist()) ^ set(_trained(0, min_count).table.keys().tolist())
        assert changed <= set(run.tracker.take().tolist())
        support.assert_keys_have_own_rows(run.model)
        run.optimizer.zero_grad()
        run.model.keyed([keys, keys])
        assert set(range(50, 63)) <= set(run.table.keys().tolist())


def test_the_same_call_finishes_a_write(interrupted):
    keys = torch.cat([trained().table.keys()[-3:], torch.arange(500, 505)])
    rows = keys[:, None].expand(-1, DIM).float()
    for run in interrupted(trained, lambda run: run.table.write_rows(keys, rows)):
        support.assert_own_rows(held := run.table.keys(), run.table.read_rows(held))
        run.table.write_rows(keys, rows)
        assert torch.equal(run.table.read_rows(keys), rows)
        assert set(keys.tolist()) <= set(run.tracker.take().tolist())
        run.table.write_rows(keys, rows, "memory")
        assert_usable(run)


def test_the_same_call_finishes_a_reset(interrupted):
    keys = trained().table.keys()[::5]
    for run in interrupted(trained, lambda run: run.table.reset_rows(keys)):
        held = run.table.keys()
        assert torch.equal(run.table.read_rows(held)[:, 0], held.float())
        run.table.reset_rows(keys)
        assert not torch.isin(run.table.keys(), keys).any()
        stored = counts(run.table.weight, run.model.keyed.slots("a")["memory"])
        assert stored.isdisjoint(keys.tolist()), "A forgotten key's values are still there."
        assert set(keys.tolist()) <= set(run.tracker.take().tolist())
        assert_usable(run)


@pytest.mark.parametrize("method", ["write_rows", "reset_rows"])
def test_the_same_call_finishes_a_change_to_plain_rows(interrupted, method):
    def make():
        config = te.TableConfig(9, DIM, torch.nn.init.ones_, name="t")
        table = te.TPUEmbedding(te.FeatureConfig(config), te.Adagrad()).tables["t"]
        table.write_rows(range(9), torch.zeros(9, DIM))
        return table, table.track_changes()

    def change(subject):
        getattr(subject[0], method)([2, 7], *[torch.ones(2, DIM)] * (method == "write_rows"))

    for table, tracker in interrupted(make, change):
        on_another_thread(functools.partial(change, (table, tracker)))
        assert table.weight[:, 0].nonzero().flatten().tolist() == [2, 7]
        assert {2, 7} <= set(tracker.take().tolist())


def after_backward():
    run = trained()
    run.model(run.batch()).backward()
    return run


def test_no_row_steps_twice(interrupted):
    for run in interrupted(after_backward, lambda run: run.optimizer.step()):
        torch.set_grad_enabled(True)
        run.optimizer.step()
        assert counts(*(counter.read_rows(ENDS) for counter in run.model.counters)) <= {12, 13}
        assert_usable(run)


def test_a_rules_first_step_leaves_no_mode_of_torch_on(interrupted):
    factors = itertools.count(1)

    def make():
        factor = next(factors)  # The rule is new, so that its first step traces it.
        rule = te.CustomRule(lambda rows, slots, gradient, rate: (rows - factor * gradient, slots))
        table = te.Embedding(4, 1, optimizer=rule)
        optimizer = te.EmbeddingOptimizer(table)
        table(torch.tensor([1])).sum().backward()
        return optimizer

    for _ in interrupted(make, lambda optimizer: optimizer.step()):
        assert _torch_compat.thread_modes()[1:] == ((), 0)


def thread_modes(device_type):
    autocast_depth = torch.autocast_increment_nesting()  # While it is too high, autocast keeps stale copies of weights.
    torch.autocast_decrement_nesting()
    autocasts = torch.is_autocast_enabled(device_type)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocasts, autocast_depth


@pytest.mark.parametrize("mode", ["grad", "inference", "autocast"])
@pytest.mark.parametrize("method", ["forward", "top_k"])
def test_a_read_leaves_the_callers_modes_as_they_were(mode, method, device):
    table, device_type = te.Embedding(4, 1, optimizer=te.SGD(), device=device), torch.device(device).type
    arguments = [torch.tensor([1])] if method == "forward" else [torch.ones(1, 1).to(device), 1]
    read = functools.partial(getattr(table, method), *arguments)
    autocast = functools.partial(torch.autocast, device_type, torch.bfloat16)
    enter = {"grad": torch.enable_grad, "inference": torch.inference_mode, "autocast": autocast}[mode]
    outside = thread_modes(device_type)
    with enter():
        read()
        numbers = event_numbers(read, is_exhaustive=True)
    for number in numbers:
        with enter():
            inside, error = thread_modes(device_type), None
            try:
                with at_event(number, interrupt):
                    read()
            except KeyboardInterrupt as caught:
                error = caught  # A notebook keeps it until the next one.
            assert thread_modes(device_type) == inside
        del error
        assert thread_modes(device_type) == outside


def test_a_model_can_be_saved_after_any_step(interrupted, tmp_path):
    for run in interrupted(trained, Run.step):
        on_another_thread(functools.partial(te.save, run.model, tmp_path))
        te.load(loaded := support.Model(), tmp_path)
        support.assert_each_table_is_of_one_moment(loaded)


def test_a_save_leaves_the_old_checkpoint_or_the_new_one(interrupted, tmp_path):
    old, run = Run(seed=1, steps=7).model, trained()
    wanted = [contents(old), contents(run.model)]
    for _ in interrupted(lambda: te.save(old, tmp_path), lambda _: te.save(run.model, tmp_path)):
        te.load(loaded := support.Model(), tmp_path)
        assert contents(loaded) in wanted and contents(run.model) == wanted[1]


def test_a_model_that_is_loaded_over_half_written_slots_starts_them_afresh():
    def make():
        return te.Embedding(4, 1, optimizer=te.Adam(bias_correction=True))

    table, source = make(), make()
    optimizer = te.EmbeddingOptimizer(table)
    table(torch.arange(4)).sum().backward()
    optimizer.step()
    with mock.patch.object(TableRows, "write", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        optimizer.load_state_dict(optimizer.state_dict())
    table.load_state_dict(source.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], te.EmbeddingOptimizer(source).state_dict()["state"])


@pytest.mark.parametrize("rule", [te.SGD(), None])
def test_every_use_of_a_partly_loaded_table_raises(rule, device, tmp_path):
    table, ids = te.Embedding(4, 1, optimizer=rule, device=device), torch.tensor([1])
    te.save(table, tmp_path)
    state, queries = table.state_dict(), torch.ones(1, 1).to(device)
    with (
        mock.patch.object(ChunkReader, "read", side_effect=OSError),
        pytest.raises(RuntimeError, match="load it again"),
    ):
        te.load(table, tmp_path)
    uses = [
        *(functools.partial(use, table) for use in (copy.deepcopy, pickle.dumps, te.unconvert)),
        *(functools.partial(use, ids) for use in (table, table.read_rows, table.reset_rows)),
        table.state_dict,
        lambda: table(ids.to(device)),
        lambda: table.top_k(queries, 1),
        lambda: table.cross_entropy(queries, ids),
        lambda: te.save(table, tmp_path),
    ]
    for use in uses + [lambda: table.weight.sum()] * bool(rule):
        with pytest.raises(RuntimeError, match=r"\['Embedding'\] are partly loaded"):
            use()
    table.load_state_dict(state)
    assert table(ids).item() == state["weight"][1].item()


def test_the_next_take_has_the_ids():
    def make():
        run = trained()
        run.step()
        return run

    wanted = make().tracker.take().tolist()
    for number in event_numbers(make().tracker.take, is_exhaustive=True):
        tracker, taken = make().tracker, None
        with contextlib.suppress(KeyboardInterrupt), at_event(number, interrupt):
            taken = tracker.take()
        assert (tracker.take() if taken is None else taken).tolist() == wanted != []
        assert not len(tracker.take())
