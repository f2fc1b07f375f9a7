"""Makes the files in `fixtures/`: what a release stored, and what it then did with each object.

`python -m tests.release.stored CASE...` writes `CASE.pt` and `CASE.expected.pt`. The committed files come from a
checkout of a release, made as `programs.py` says: 96af424 for the cases that start with `96af424_`, and 5351d5d for the
others but `sparse`, which comes from the commit that added it. Never rewrite them from later code.

A case's `use` reads an object through the public API, trains it for a step, and reads it again. The expected file
holds the result for the object that was stored, and a test compares that with the result for the loaded one.
"""

import copy
import dataclasses
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

import torch_tpu_embed as te
from tests.release import models
from tests.support.devices import run_child, sync

FIXTURES = Path(__file__).with_name("fixtures")
CHIPS = 4


def plain(value):
    """A flat dict of plain values, by their paths in `value`. A tensor gives its dtype and shape, and a list."""
    flat = {}
    for path, leaf in pytree.tree_flatten_with_path(value)[0]:
        is_tensor = isinstance(leaf, torch.Tensor)
        flat[pytree.keystr(path)] = (
            (str(leaf.dtype), tuple(leaf.shape), leaf.detach().cpu().flatten().tolist()) if is_tensor else leaf
        )
    return flat


def _optimizer_of(model):
    """Its dense optimizer has no state, so that a new one resumes the training."""
    dense = torch.optim.SGD(model.parameters(), 0.05)
    has_rule = any(
        not parameter.numel() or type(parameter) is not torch.nn.Parameter for parameter in model.parameters()
    )
    return te.EmbeddingOptimizer(model, dense) if has_rule else dense


def _step(optimizer, forward):
    optimizer.zero_grad()
    outputs = forward()
    models.loss_of(outputs).backward()
    optimizer.step()
    sync(pytree.tree_leaves(outputs)[0].device)
    return outputs


def _numbered_as_released(state, optimizer):
    """The release also gave a number to each table that the dense optimizer holds."""
    dense = getattr(optimizer, "_dense", None)
    if dense is None:
        return state
    listed, own = ([id(p) for group in one.param_groups for p in group["params"]] for one in (optimizer, dense))
    released = listed[: len(optimizer.param_groups) - len(dense.param_groups)] + own
    return {released.index(listed[number]): value for number, value in state.items()}


def _read(model, optimizer):
    modules, saved = dict(model.named_modules()), optimizer.state_dict()
    embeddings = {name: one for name, one in modules.items() if isinstance(one, te.TPUEmbedding)}
    stock = {name: one for name, one in modules.items() if isinstance(one, torch.nn.Embedding | torch.nn.EmbeddingBag)}
    tables = {f"{name}/{key}": one.tables[key] for name, one in embeddings.items() for key in one.tables} | stock
    options = ("padding_idx", "mode", "include_last_offset", "num_embeddings", "embedding_dim", "training")
    groups = [{key: group.get(key) for key in ("name", "lr", "initial_lr")} for group in saved["param_groups"]]
    return plain(
        {
            "state_dict": dict(model.state_dict()),
            "optimizer_state": _numbered_as_released(saved["state"], optimizer),
            "groups": groups,
            "parameters": len(list(model.parameters())),
            "requires_grad": {name: one.weight.requires_grad for name, one in tables.items()},
            "dropped_ids": {name: one.dropped_ids() for name, one in embeddings.items()},
            "is_drop_in": {name: isinstance(one, te.Embedding | te.EmbeddingBag) for name, one in stock.items()},
            "options": {name: {key: getattr(one, key, None) for key in options} for name, one in stock.items()},
        }
    )


def _resume(model, forward=None, optimizer=None, scheduler=None):
    optimizer = optimizer or _optimizer_of(model)
    before = _read(model, optimizer)
    outputs = _step(optimizer, partial(forward, model) if forward else model)
    if scheduler:
        scheduler.step()
    containers = [type(one).__name__ for one in _containers(outputs)]
    return {"stored": before, "outputs": plain([outputs, containers]), "stepped": _read(model, optimizer)}


def _containers(value):
    if not isinstance(value, torch.Tensor):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from _containers(child)


def _scheduler_of(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def _train(optimizer, forward, scheduler=None):
    for _ in range(2):
        _step(optimizer, forward)
        if scheduler:
            scheduler.step()


def _trained(build, forward=None, scheduled=True):
    model = build()
    optimizer = _optimizer_of(model)
    _train(optimizer, partial(forward, model) if forward else model, _scheduler_of(optimizer) if scheduled else None)
    return model


class Case(NamedTuple):
    make: Callable
    use: Callable


def _whole(build, forward=None, scheduled=True):
    """A module that is stored by `torch.save(model)`."""
    return Case(partial(_trained, build, forward, scheduled), partial(_resume, forward=forward))


def _with_adam(build, scheduled):
    model = build()
    optimizer = te.EmbeddingOptimizer(model, torch.optim.Adam(model.parameters(), 0.03))
    return model, optimizer, *([_scheduler_of(optimizer)] if scheduled else [])


def _trained_with_adam(build, scheduled):
    model, optimizer, *scheduler = parts = _with_adam(build, scheduled)
    _train(optimizer, model, *scheduler)
    return parts


def _resume_parts(parts):
    return _resume(parts[0], None, *parts[1:])


def _state_dicts(build, scheduled=True):
    def use(states):
        parts = _with_adam(build, scheduled)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        return _resume_parts(parts)

    return Case(lambda: [part.state_dict() for part in _trained_with_adam(build, scheduled)], use)


def _with_adagrad(model):
    """Unlike Adam, Adagrad makes state for every parameter at once, and so for the tables too."""
    dense = torch.optim.Adagrad(model.parameters(), 0.03, lr_decay=0.1, initial_accumulator_value=0.2)
    return dense, te.EmbeddingOptimizer(model, dense)


def _adagrad_states():
    model = models.drop_ins()
    dense, optimizer = _with_adagrad(model)
    _train(optimizer, model)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "dense": dense.state_dict()}


def _use_adagrad_states(states):
    """The dense optimizer's own state dict is what a checkpoint's `extra` holds."""
    results = {}
    for route in ("optimizer", "dense"):
        model = models.drop_ins()
        dense, optimizer = _with_adagrad(model)
        model.load_state_dict(states["model"])
        (dense if route == "dense" else optimizer).load_state_dict(copy.deepcopy(states[route]))
        for stage, values in _resume(model, None, optimizer).items():
            results.setdefault(stage, {}).update({f"{route}{path}": value for path, value in values.items()})
    return results


def _mixed_and_optimizer():
    model, optimizer = _with_adam(models.mixed, scheduled=False)
    _train(optimizer, partial(models.each_part, model))
    return model, optimizer


def _served(model):
    return {str(dtype): te.unconvert(model, dtype=dtype) for dtype in (None, torch.float16, torch.int8)}


def _use_served(copies):
    """It also changes a served vocabulary, as a server that follows training does."""

    def read(served):
        keyed = served["keyed"]
        vocabularies = [keyed.rows, keyed.no_rule, keyed.many.tables["counted"]]
        return [[table.keys(), table.read_rows(table.keys())] for table in vocabularies]

    stored = plain({name: read(served) for name, served in copies.items()})
    outputs = plain({name: models.each_part(served) for name, served in copies.items()})
    for served in copies.values():
        served["keyed"].rows.reset_rows([7])
        served["keyed"].rows.write_rows([99], torch.ones(1, models.DIM))
    return {"stored": stored, "outputs": outputs, "stepped": plain({name: read(one) for name, one in copies.items()})}


def _served_states():
    return {name: served.state_dict() for name, served in _served(_mixed_and_optimizer()[0]).items()}


def _use_served_states(states):
    copies = _served(models.mixed())
    for name, served in copies.items():
        served.load_state_dict(states[name])
    return _use_served(copies)


def _nested(embedding):
    return embedding(*models.nested_input())


def _each_table(embedding):
    return embedding([models.IDS] * len(embedding.tables))


def _materialise(modules):
    assert all(parameter.is_meta for parameter in modules.parameters())
    modules.to_empty(device="cpu")
    zeros = plain({"zeros": modules["one"].weight.detach() == 0})  # The other rows are random.
    return _resume(modules["many"], _each_table) | {"drop_in": zeros}


def _use_lone_table(table):
    before = plain([dict(table.state_dict()), table.weight.detach(), table.weight.requires_grad])
    table.load_state_dict({"weight": torch.ones(models.ROWS, models.DIM)})
    return {"stored": before, "loaded": plain(dict(table.state_dict()))}


def _only_table():
    return _trained(lambda: models.listed(models.table("a", te.Adam(0.1))), _each_table).tables["a"]


def _new_nested():
    embedding = models.nested()
    for name in embedding.tables:
        values = torch.empty(embedding.tables[name].weight.shape)
        models.fill(values)
        embedding.tables[name].load_state_dict({"weight": values})
    return embedding


def _use_prepare(prepare):
    return _resume(_new_nested(), lambda embedding: embedding(prepare(*models.nested_input())))


def _declarations():
    initial = np.linspace(-1, 1, models.ROWS * models.DIM).reshape(models.ROWS, models.DIM)
    options = {"quantization_config": te.QuantizationConfig(9, -1.0, 1.0), "dtype": torch.bfloat16, "trainable": False}
    return {
        "rules": [*models.rules().values(), te.SGD(models.rate)],
        "table": models.table("a", te.Adam(0.1), initializer=initial, combiner="sum", **options),
        "features": models.nested_configs(),
        "ragged": models.WEIGHTS,
    }


def _fields_of(value):
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    if dataclasses.is_dataclass(value):
        own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class": getattr(te, type(value).__name__) is type(value) and type(value).__name__} | pytree.tree_map(
            _fields_of, own
        )
    return str(value) if isinstance(value, torch.dtype) else getattr(value, "__name__", value)


def _use_declarations(stored):
    embedding = te.TPUEmbedding(stored["features"], stored["rules"][1])
    return {"stored": plain(pytree.tree_map(_fields_of, stored)), "module": plain(list(embedding.tables))}


def _built_on_xla():
    embedding = models.two_tables(device="xla")
    embedding.build(512, max_ids_per_sample=4)
    return embedding


def _on_a_mesh():
    import torch_xla.distributed.spmd as xs

    return models.two_tables(device="xla", mesh=xs.Mesh(np.arange(CHIPS), (CHIPS,), ("data",)))


def _each_table_on_a_mesh(embedding):
    return embedding([models.IDS.repeat(CHIPS, 1)] * len(embedding.tables))


STATE_DICTS = {
    "state_every_rule": _state_dicts(models.every_rule),
    "state_callable_rate": _state_dicts(models.callable_rate, scheduled=False),
    "state_kinds_of_table": _state_dicts(models.kinds_of_table),
    "state_drop_ins": _state_dicts(models.drop_ins),
    "96af424_state_keys": _state_dicts(models.Keyed),
    "96af424_state_dense_adagrad": Case(_adagrad_states, _use_adagrad_states),
    "96af424_state_served": Case(_served_states, _use_served_states),
}
PICKLES = {
    "nested": _whole(models.nested, _nested),
    "every_rule": _whole(models.every_rule),
    "kinds_of_table": _whole(models.kinds_of_table),
    "callable_rate": _whole(models.callable_rate, scheduled=False),
    "moved": _whole(models.moved),
    "drop_ins": _whole(models.drop_ins),
    "tied_drop_ins": _whole(models.tied_drop_ins),
    "converted": _whole(partial(models.converted, te.Adagrad(0.2))),
    "converted_with_no_rule": _whole(partial(models.converted, None)),
    "meta": Case(models.on_meta, _materialise),
    "lone_table": Case(lambda: _trained(models.two_tables, _each_table).tables["a"], _use_lone_table),
    "only_table": Case(_only_table, lambda table: {"stored": _read(table, te.EmbeddingOptimizer(table))}),
    "model_and_optimizer": Case(lambda: _trained_with_adam(models.tied_drop_ins, True)[:2], _resume_parts),
    "prepare": Case(lambda: models.nested().prepare, _use_prepare),
    "declarations": Case(_declarations, _use_declarations),
    "96af424_model_and_optimizer": Case(
        _mixed_and_optimizer, lambda parts: _resume(parts[0], models.each_part, parts[1])
    ),
    "sparse": Case(models.sparse_and_adagrad, lambda parts: _resume(parts[0], optimizer=parts[1])),
    "96af424_nested": _whole(models.nested, _nested),
    "96af424_served": Case(lambda: _served(_mixed_and_optimizer()[0]), _use_served),
}
FROM_XLA = {
    "xla": _whole(models.on_xla),
    "xla_built": _whole(_built_on_xla, _each_table),
    "sparsecore": _whole(partial(models.two_tables, device="xla", backend="sparsecore"), _each_table),
}
FROM_A_MESH = {"mesh": _whole(_on_a_mesh, _each_table_on_a_mesh)}
CASES = STATE_DICTS | PICKLES | FROM_XLA | FROM_A_MESH


def load(case, **keywords):
    """State dicts hold only tensors and plain values. The other files are pickles that this project made."""
    return torch.load(FIXTURES / f"{case}.pt", weights_only=case in STATE_DICTS, **keywords)


def expected(case):
    return torch.load(FIXTURES / f"{case}.expected.pt", weights_only=True)


def _write(cases, sharded):
    import torch_xla
    import torch_xla.runtime as xr

    if sharded:
        xr.use_spmd()
    torch_xla.device()  # A CPU backward before the first XLA device is made breaks every later XLA backward.
    warnings.filterwarnings("ignore", "This device has no SparseCore")
    for case in cases:
        torch.manual_seed(1)
        value = CASES[case].make()
        torch.save(value, FIXTURES / f"{case}.pt")
        torch.save(CASES[case].use(value), FIXTURES / f"{case}.expected.pt")


if __name__ == "__main__":
    os.environ["PJRT_DEVICE"] = "CPU"
    for sharded in (False, True):
        if chosen := [case for case in sys.argv[1:] if (case in FROM_A_MESH) == sharded]:
            run_child(_write, chosen, sharded, devices=CHIPS if sharded else 1)
