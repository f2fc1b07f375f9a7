"""What a checkpoint keeps of a model, and which models it loads into."""

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.checkpoint.support import Model, Run, assert_refused, assert_same, contents, read_manifest, snapshot
from tests.support.devices import Counters, sync
from torch_tpu_embed._checkpoint import participants
from torch_tpu_embed._core.table_rows import TableRows

RULES = [te.SGD(), te.Adagrad(), te.AdagradMomentum(), te.Adam(), te.FTRL(0.1), te.RowwiseAdagrad()]


def stepped(module):
    optimizer = te.EmbeddingOptimizer(module)
    module(torch.tensor([0, 3, 39])).sum().backward()
    optimizer.step()
    return module


def test_training_continues_exactly(device, url):
    run = Run(Model(device=device), device).train(2).save(url)
    resumed = Run(Model(1, device=device), device).resume(url)
    assert_same(snapshot(resumed.train(3).model), snapshot(run.train(3).model))


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_rule_keeps_its_slots(rule, dtype, tmp_path):
    source, target = (te.Embedding(40, 3, dtype=dtype, optimizer=rule) for _ in range(2))
    te.save(stepped(source), tmp_path)
    assert te.load(target, tmp_path) is None
    assert_same(snapshot(target), snapshot(source))


def test_no_table_is_read_whole(tmp_path, monkeypatch):
    model = Model()
    monkeypatch.delattr(TableRows, "read_all")
    te.save(model, tmp_path)
    te.load(model, tmp_path)
    assert max(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) < 3000


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = te.Embedding(300, 5), nn.BatchNorm1d(3)
        self.experts = nn.Parameter(torch.randn(2, 90, 7))
        self.register_buffer("scalar", torch.randn(()))
        self.register_buffer("empty", torch.zeros(0, 3))
        self.register_buffer("narrow", torch.zeros(3, 0))
        self.register_buffer("mask", torch.rand(3000) > 0.5)
        self.register_buffer("brain", torch.randn(70, 9).bfloat16())
        self.register_buffer("counts", torch.randint(2**60, (500,)))
        self.register_buffer("scratch", torch.randn(2), persistent=False)
        self.norm.num_batches_tracked += torch.randint(1000, ())
        self.notes = {"seen": (int(torch.randint(1000, ())), torch.randn(2))}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state
        if "seen" not in state:
            raise KeyError("no notes")


def test_dense_state_of_every_kind(device, tmp_path):
    source, target = Assorted().to(device), Assorted().to(device)
    parameters, scratch = list(target.parameters()), target.scratch.cpu().clone()
    te.save(source, tmp_path)
    te.load(target, tmp_path)
    assert_same(snapshot(target), snapshot(source))
    assert_same(target.notes, source.notes)
    assert_same(target.scratch.cpu(), scratch)
    assert all(new is old for new, old in zip(target.parameters(), parameters))
    manifest = read_manifest(tmp_path)
    for key in ("table.weight", "experts", "mask"):
        assert len(manifest["arrays"][manifest["model"][key]["tensor"]]["chunks"]) > 2


def test_strided_and_sparse_tensors(tmp_path):
    def make():
        model = nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
        model.transposed = nn.Parameter(torch.randn(30, 40).T)
        model.register_buffer("graph", torch.randn(5, 5).relu().to_sparse())
        return model

    source, target = make(), make()
    te.save(source, tmp_path)
    te.load(target, tmp_path)
    assert_same(snapshot(target), snapshot(source))
    assert target.weight.is_contiguous(memory_format=torch.channels_last)


def test_extra_state_that_the_model_refuses_changes_nothing(tmp_path):
    source, target = Assorted(), Assorted()
    source.notes, notes = {}, target.notes
    te.save(source, tmp_path)
    assert_refused(target, tmp_path, KeyError, "no notes")
    assert_same(target.notes, notes)


def test_state_dict_hooks_run(tmp_path):
    def make():
        model = nn.Linear(2, 2)
        model.register_state_dict_post_hook(lambda _, state, *rest: state.update(bias=-state["bias"]))
        model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(bias=-state["bias"]))
        model.register_load_state_dict_post_hook(lambda module, _: setattr(module, "total", module.weight.sum()))
        return model

    source, target = make(), make()
    te.save(source, tmp_path)
    te.load(target, tmp_path)
    assert_same((target.bias, target.total), (source.bias, source.weight.sum()))


def test_a_table_that_state_dict_hides_is_refused(tmp_path):
    model = te.Embedding(4, 2, optimizer=te.SGD())
    model.register_state_dict_post_hook(lambda _, state, *rest: state.clear())
    with pytest.raises(ValueError, match="leaves out or replaces the weight"):
        te.save(model, tmp_path)


def pair(rule, tied):
    model = nn.Sequential(te.Embedding(40, 3, optimizer=rule), te.Embedding(40, 3, optimizer=rule))
    if tied:
        model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("rule", [te.Adagrad(), None], ids=["rule", "no rule"])
def test_tied_tables_are_stored_once(rule, tmp_path):
    source = pair(rule, tied=True)
    te.save(source, tmp_path)
    assert len(read_manifest(tmp_path)["arrays"]) == (2 if rule else 1)
    for target in (pair(rule, tied=True), pair(rule, tied=False)):
        te.load(target, tmp_path)
        assert_same(snapshot(target), snapshot(source))
    te.save(pair(rule, tied=False), tmp_path)
    assert_refused(source, tmp_path, ValueError, "'0.weight' and '1.weight' are tied in the model")


def test_a_module_that_is_used_twice(tmp_path):
    source, target = (nn.Sequential(*[te.Embedding(40, 3, optimizer=te.Adagrad())] * 2) for _ in range(2))
    te.save(source, tmp_path)
    te.load(target, tmp_path)
    assert_same(snapshot(target), snapshot(source))


def compiled(seed):
    model = Model(seed)
    model.head = torch.compile(model.head, backend="eager")
    return torch.compile(model, backend="eager")


def test_compiled_and_bare_models_load_each_other(tmp_path):
    te.save(compiled(1), tmp_path)
    te.load(bare := Model(2), tmp_path)
    assert_same(snapshot(bare), snapshot(Model(1)))
    te.save(Model(3), tmp_path)
    te.load(wrapped := compiled(4), tmp_path)
    assert_same(list(snapshot(wrapped).values()), list(snapshot(Model(3)).values()))


def test_a_child_that_is_named_module_keeps_its_name(tmp_path):
    te.save(nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}), tmp_path)
    assert list(read_manifest(tmp_path)["model"]) == ["module.weight"]


def test_serving_takes_only_the_weights(device, tmp_path):
    trained = Run(Model()).train(2).save(tmp_path).model
    te.load(serving := Model(1, rules=False, device=device), tmp_path)
    assert_same(snapshot(serving), dict(trained.state_dict()))


def test_stock_modules_load_a_converted_model(tmp_path):
    te.save(source := stepped(te.convert(nn.Sequential(nn.Embedding(40, 3)), te.Adagrad())), tmp_path)
    te.load(stock := nn.Sequential(nn.Embedding(40, 3)), tmp_path)
    assert_same(stock.state_dict(), source.state_dict())


def test_tables_saved_with_no_rule_start_their_slots_afresh(tmp_path):
    te.save(stock := nn.Embedding(40, 3), tmp_path)
    target = stepped(te.Embedding(40, 3, optimizer=te.Adagrad(0.3)))
    with pytest.warns(UserWarning, match="saved with no rule, so their slots start afresh"):
        te.load(target, tmp_path)
    assert_same(snapshot(target), snapshot(te.Embedding(40, 3, _weight=stock.weight, optimizer=te.Adagrad(0.3))))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((41, 3), {}, r"table '0.weight' was saved with shape \[40, 3\], but has shape \[41, 3\]"),
        ((39, 3), {}, r"table '0.weight' .* has shape \[39, 3\]"),
        ((30, 4), {}, r"table '0.weight' .* has shape \[30, 4\]"),
        ((41, 3), {"optimizer": None}, r"'0.weight' .* has shape \[41, 3\]"),
        ((40, 3), {"dtype": torch.bfloat16}, "table '0.weight' was saved as torch.float32, but is torch.bfloat16"),
        ((40, 3), {"optimizer": te.SGD()}, "table '0.weight' was saved with Adagrad .* but has SGD"),
        ((40, 3), {"optimizer": te.RowwiseAdagrad()}, "saved with Adagrad .* but has RowwiseAdagrad"),
    ],
)
def test_a_table_that_does_not_fit_is_named(shape, options, message, tmp_path):
    te.save(nn.Sequential(te.Embedding(40, 3, optimizer=te.Adagrad()), nn.Linear(3, 1)), tmp_path)
    target = nn.Sequential(te.Embedding(*shape, **{"optimizer": te.Adagrad(), **options}), nn.Linear(3, 1))
    assert_refused(target, tmp_path, ValueError, message)


def test_missing_and_unexpected_keys_are_named(tmp_path):
    te.save(nn.ModuleDict({"old": nn.Linear(1, 1, bias=False), "both": nn.Linear(1, 1)}), tmp_path)
    target = nn.ModuleDict({"new": nn.Linear(1, 1, bias=False), "both": nn.Linear(1, 1)})
    assert_refused(target, tmp_path, ValueError, "it lacks 'new.weight', and the model has no 'old.weight'")


def test_rates_are_restored_unless_they_came_from_a_function(tmp_path):
    def loaded_rate(saved, own):
        te.save(te.Embedding(40, 3, optimizer=te.SGD(saved)), tmp_path)
        te.load(target := te.Embedding(40, 3, optimizer=te.SGD(own)), tmp_path)
        before = target.state_dict()["weight"][0, 0].item()
        return before - stepped(target).state_dict()["weight"][0, 0].item()

    assert loaded_rate(0.5, 0.25) == pytest.approx(0.5)
    assert loaded_rate(0.5, lambda: 0.25) == pytest.approx(0.25)
    assert loaded_rate(lambda: 0.5, lambda: 0.25) == pytest.approx(0.25)
    assert loaded_rate(lambda: 0.5, 0.25) == pytest.approx(0.25)


def test_a_meta_model_needs_memory_first(tmp_path):
    te.save(source := te.Embedding(40, 3, optimizer=te.Adagrad()), tmp_path)
    target = te.Embedding(40, 3, optimizer=te.Adagrad(), device="meta")
    for call in (te.load, te.save):
        with pytest.raises(ValueError, match="'weight' is on the meta device. Call model.to_empty"):
            call(target, tmp_path)
    te.load(target.to_empty(device="cpu"), tmp_path)
    assert_same(snapshot(target), snapshot(source))


def test_lazy_modules_and_other_arguments_are_refused(tmp_path):
    with pytest.raises(ValueError, match="Run the model once first"):
        te.save(nn.LazyLinear(2), tmp_path)
    with pytest.raises(TypeError, match="Expected the model"):
        te.save(Model().state_dict(), tmp_path)
    assert not contents(tmp_path)


def test_pending_gradients_survive_a_save_and_stop_a_load(tmp_path):
    model = te.Embedding(40, 3, optimizer=te.SGD(1.0))
    optimizer, before = te.EmbeddingOptimizer(model), snapshot(model)
    model(torch.tensor([2])).sum().backward()
    te.save(model, tmp_path)
    assert_refused(model, tmp_path, RuntimeError, r"Call step\(\) or zero_grad\(\) first")
    optimizer.step()
    assert_same(model.state_dict()["weight"][2], before["weight"][2] - 1)
    te.load(model, tmp_path)
    assert_same(snapshot(model), before)


@pytest.mark.xla
def test_a_bad_device_id_stops_the_save(tmp_path):
    model = te.Embedding(40, 3, optimizer=te.SGD(), device="xla")
    model(torch.tensor([40]).to("xla"))
    with pytest.raises(te.InvalidIdError):
        te.save(model, tmp_path)
    assert not contents(tmp_path)


@pytest.mark.xla
def test_a_save_includes_a_step_that_has_not_run(tmp_path):
    values = torch.randn(40, 3)
    on_cpu, on_xla = (te.Embedding(40, 3, _weight=values, optimizer=te.SGD(1.0), device=d) for d in ("cpu", "xla"))
    te.save(stepped(on_xla), tmp_path)
    te.load(target := te.Embedding(40, 3, optimizer=te.SGD()), tmp_path)
    assert_same(snapshot(target), snapshot(stepped(on_cpu)))


@pytest.mark.xla
def test_checkpoints_stop_compiling_and_leave_the_step_alone(tmp_path):
    run = Run(Model(device="xla"), "xla").train(11).save(tmp_path)
    te.load(run.model, tmp_path)
    run.step = 5  # batches that it has seen
    counters = Counters()
    run.train(1).save(tmp_path).train(1)
    te.load(run.model, tmp_path)
    run.train(1)
    sync()
    assert (counters.compiles, counters.fallbacks) == (0, [])


def test_progress_shows_only_when_the_work_is_long(tmp_path, capsys, monkeypatch):
    for seconds, shows in ((1e6, False), (0, True)):
        monkeypatch.setattr(participants, "_QUIET_SECONDS", seconds)
        te.save(Model(), tmp_path)
        te.load(Model(), tmp_path)
        printed = capsys.readouterr()
        assert ("Saving: 100%" in printed.err, "Loading: 100%" in printed.err, printed.out) == (shows, shows, "")
