"""`convert`: swaps the drop-ins into an existing model."""

import abc
import copy
import functools
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._callers import warn
from torch_tpu_embed._config import TABLE_DTYPES
from torch_tpu_embed._core.placement import Placement
from torch_tpu_embed._devices import Device, place
from torch_tpu_embed._modules import drop_ins, late_rule
from torch_tpu_embed._modules.other_modules import link
from torch_tpu_embed._modules.table_module import TableModule, hold_table
from torch_tpu_embed._rules import WEIGHT, Rule, check_rule
from torch_tpu_embed._tables.autograd import register_lasting_hook
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.storage import make_parameter
from torch_tpu_embed._tables.table import OWN_WEIGHT
from torch_tpu_embed._tables.weight import table_of_parameter

Model = TypeVar("Model", bound=nn.Module)
_STOCK = (nn.Embedding, nn.EmbeddingBag)
_OUR_NAMES = {"_table", OWN_WEIGHT} | {name for name in dir(drop_ins.Embedding) if "__" not in name} - {
    *dir(nn.Embedding),
    *dir(abc.ABC),
}


def convert(
    model: Model,
    optimizer: Rule | None = None,
    *,
    sparse: bool = False,
    parameters: Iterable[str] = (),
    skip: Iterable[str] = (),
    device: Device = None,
    mesh: Any = None,
    process_group: Any = None,
    gradient_reduction: str = "mean",
    backend: str = "auto",
) -> Model:
    """Replaces each `nn.Embedding` and `nn.EmbeddingBag` of `model` with its drop-in, and returns the model.

    Each weight stays the same Parameter, and on the CPU keeps its memory. Ties, hooks, freezing, training mode and the
    methods of subclasses carry over. A module that cannot be replaced safely stays, with a warning that says why. If
    there is nothing else to convert, this library's own modules that have no rule get `optimizer` or become sparse.

    Args:
        model: The model, which is changed in place. If it is itself an embedding, use the result.
        optimizer: The update rule of the tables, which an `EmbeddingOptimizer` applies.
        sparse: With no `optimizer`, whether all tables get row gradients, for a torch optimizer to apply. Those of
            modules that have `sparse=True` get them in any case.
        parameters: Names of 2-D Parameters to make tables too: bare ones, and embeddings' weights that are tied to
            another kind of layer. They stay tied.
        skip: Names of modules to leave alone, with everything under them.
        device: Where the tables go. By default they stay where they are.
        mesh, process_group, gradient_reduction, backend: As in `TPUEmbedding`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.EmbeddingBag(1000, 16), torch.nn.Linear(16, 1))
        >>> te.convert(model, sparse=True)[0]
        EmbeddingBag(1000, 16, mode='mean', sparse=True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module. Received: {type(model)}")
    check_rule(optimizer)
    _checks.boolean("sparse", sparse)
    keywords = drop_ins.placement_keywords(mesh, process_group, gradient_reduction, backend)
    modules, stores_all = dict(model.named_modules(remove_duplicate=False)), sparse or optimizer is not None
    skipped, named = _skipped(modules, skip), _named(model, parameters)
    chosen, refusals = _choose(modules, skipped, stores_all, set(map(id, named.values())))
    own, own_refusals = (
        _choose_own(modules, skipped, optimizer, is_alone=not chosen and not named) if stores_all else ([], [])
    )
    refusals += own_refusals
    if not chosen and not own and not named:
        reasons = " ".join(refusals) or "It has no nn.Embedding or nn.EmbeddingBag outside skip."
        raise ValueError(f"convert found nothing to convert in {type(model).__name__}. {reasons}")
    weights = {id(weight): (name, weight) for name, weight in reversed(named.items())}
    weights |= {id(one.weight): (name or type(one).__name__, one.weight) for name, one in reversed(chosen.items())}
    stored = {id(one.weight) for one in chosen.values() if one.sparse}.union(weights if stores_all else ())
    if bare := [name for name, weight in named.items() if id(weight) not in stored]:
        raise ValueError(f"parameters={_checks.show(bare)} can become tables only with sparse=True or an optimizer.")
    for refusal in refusals:
        warn(refusal)

    def placement_of(weight: Tensor) -> Placement:
        return place(drop_ins.device_for(weight, device, mesh), **keywords)

    # Every table is made before the model changes, so that a failure leaves it as it was.
    if own:
        collections = [
            late_rule.stored_copy(one, optimizer, placement_of(next(iter(one.values())).weight)) for one in own
        ]
        for holders, collection in zip(own, collections):
            late_rule.hand_over(holders, collection)
        return model
    in_order = dict.fromkeys([*(id(one.weight) for one in chosen.values()), *map(id, named.values())])
    tables = {
        key: _table_for(*weights[key], optimizer, placement_of(weights[key][1]), key in stored) for key in in_order
    }
    for key, ref in tables.items():
        _take_over(weights[key][1], ref)
    swapped = {id(module): _drop_in_for(module, tables[id(module.weight)]) for module in chosen.values()}
    for parent in [*modules.values(), *swapped.values()]:
        for name, child in parent._modules.items():
            parent._modules[name] = swapped.get(id(child), child)
        for ref in () if id(parent) in swapped else filter(None, map(table_of_parameter, parent._parameters.values())):
            link(parent, ref)
    return swapped.get(id(model), model)  # type: ignore[return-value]


def _table_for(name: str, weight: Tensor, rule: Rule | None, placement: Placement, is_stored: bool) -> TableRef:
    if not is_stored and weight.device != placement.runtime.device:
        weight = nn.Parameter(weight.detach().to(placement.runtime.device), weight.requires_grad)
    return drop_ins.make_table(name, weight, rule, placement, is_sparse=is_stored and rule is None)


def _take_over(weight: Any, ref: TableRef) -> None:
    """Makes a model's Parameter the table's. Only a dense table that has changed its device needs a new one."""
    if ref.is_stored:
        gradient = weight.grad if ref.collection.is_sparse and weight.device == ref.collection.device else None
        make_parameter(ref, weight).grad = gradient
    elif ref.table.parameter is not weight:
        register_lasting_hook(weight, functools.partial(_refuse_gradient, ref.table.name))


def _refuse_gradient(name: str, gradient: Tensor | None) -> None:
    raise RuntimeError(
        f"A gradient reached the Parameter that table {name!r} replaced when it moved, and would be lost. Read .weight "
        "from the module each time, or move the model before convert."
    )


def _named(model: nn.Module, names: Iterable[str]) -> dict[str, nn.Parameter]:
    known = dict(model.named_parameters(remove_duplicate=False))
    named = {}
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str) or name not in known:
            matrices = [key for key, parameter in known.items() if parameter.ndim == 2]
            raise ValueError(
                f"parameters names {name!r}, which is no Parameter. The 2-D ones are {_checks.show(matrices)}."
            )
        weight = named[name] = known[name]
        if (
            type(weight) is not nn.Parameter
            or weight.ndim != 2
            or not weight.numel()
            or weight.dtype not in TABLE_DTYPES
        ):
            raise ValueError(
                f"parameters names {name!r}, a {type(weight).__name__} of shape {list(weight.shape)} and "
                f"{weight.dtype}. A table needs an ordinary 2-D Parameter, not empty, in float32 or bfloat16."
            )
    return named


def _skipped(modules: dict[str, nn.Module], skip: Iterable[str]) -> set[int]:
    skipped: set[int] = set()
    for name in [skip] if isinstance(skip, str) else skip:
        if not isinstance(name, str) or name not in modules:
            known = [key for key, module in modules.items() if isinstance(module, _STOCK)]
            raise ValueError(f"skip names {name!r}, which is no module. The embeddings are {_checks.show(known)}.")
        skipped.update(map(id, modules[name].modules()))
    return skipped


def _choose(
    modules: dict[str, nn.Module], skipped: set[int], stores_all: bool, named: Container[int]
) -> tuple[dict[str, Any], list[str]]:
    """The modules to convert, each under one name, and a sentence for each that must stay.

    The Parameters whose identities are in `named` may be tied to anything.
    """
    reasons = {
        name: _obstacle(module, stores_all)
        for name, module in modules.items()
        if isinstance(module, _STOCK) and not isinstance(module, TableModule) and id(module) not in skipped
    }
    able = {name for name, reason in reasons.items() if reason is None}
    other_holders = defaultdict(list)
    for name, module in modules.items():
        for key, parameter in module._parameters.items():
            if (name not in able or key != WEIGHT) and id(parameter) not in named:
                other_holders[id(parameter)].append(f"{name}.{key}".lstrip("."))

    chosen: dict[int, tuple[str, nn.Module]] = {}
    refusals = []
    for name, reason in reasons.items():
        if reason is None and (holders := other_holders.get(id(modules[name].weight))):
            reason = f"its weight is tied to {holders[0]!r}. To convert both, pass parameters=[{holders[0]!r}]."
        if reason is None:
            chosen.setdefault(id(modules[name]), (name, modules[name]))
        else:
            refusals.append(f"convert leaves {name!r} alone: {reason}")
    return dict(chosen.values()), refusals


def _choose_own(
    modules: dict[str, nn.Module], skipped: set[int], rule: Rule | None, *, is_alone: bool
) -> tuple[list[late_rule.Holders], list[str]]:
    """This library's modules that are to change. Beside modules to convert, their kind may be on purpose."""
    groups = late_rule.candidates(modules, skipped, rule)
    if groups and not is_alone:
        names = _checks.show([name for holders in groups for name in holders])
        return [], [f"convert leaves {names} with no rule, as they were made. To change them, call it again."]
    reasons = [(holders, late_rule.obstacle(holders, modules)) for holders in groups]
    refusals = [f"convert leaves {next(iter(holders))!r} alone: {reason}" for holders, reason in reasons if reason]
    return [holders for holders, reason in reasons if not reason], refusals


def _obstacle(module: Any, stores_all: bool) -> str | None:
    if "forward" in vars(module):
        return "its forward has been replaced on the instance."
    registered = {*module._parameters, *module._buffers, *module._modules}
    if taken := sorted(name for name in _OUR_NAMES if name in registered or (name[0] == "_" and hasattr(module, name))):
        return f"a drop-in needs the name {taken[0]!r} for itself."
    weight = module._parameters.get(WEIGHT)
    if type(weight) is not nn.Parameter:
        return "its weight is not an ordinary Parameter."
    if not weight.numel():
        return "its table is empty."
    return drop_ins.unsupported_option(module, stores_all or module.sparse, weight.dtype)


def _drop_in_for(module: Any, ref: TableRef) -> TableModule:
    """A drop-in with the attributes of `module`. They share hook dicts, so that hook handles still work."""
    new = empty_drop_in(type(module))
    new.__dict__.update(module.__dict__)
    for registry in ("_parameters", "_buffers", "_modules"):
        new.__dict__[registry] = copy.copy(module.__dict__[registry])
    _torch_compat.rebind_load_hooks(new)
    hold_table(new, ref)
    drop_ins.note_padding(new)
    return new


def empty_drop_in(stock: type) -> drop_ins.DropIn:
    return object.__new__(drop_ins.drop_in_class(stock))
