"""`convert`: swaps the drop-ins into an existing model."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._callers import warn
from torch_tpu_embed._devices import Device, place
from torch_tpu_embed._modules import drop_ins, late_rule
from torch_tpu_embed._modules.table_module import TableModule, hold_table, refuse_gradients_of
from torch_tpu_embed._rules import WEIGHT, Rule, check_rule
from torch_tpu_embed._tables.collection import TableRef

Model = TypeVar("Model", bound=nn.Module)
_STOCK = (nn.Embedding, nn.EmbeddingBag)


def convert(
    model: Model,
    optimizer: Rule | None = None,
    *,
    skip: Iterable[str] = (),
    device: Device = None,
    mesh: Any = None,
    process_group: Any = None,
    gradient_reduction: str = "mean",
    backend: str = "auto",
) -> Model:
    """Replaces each `nn.Embedding` and `nn.EmbeddingBag` of `model` with its drop-in, and returns the model.

    Values, ties between embeddings, hooks, freezing and training mode carry over. A module that cannot be
    replaced safely stays, with a warning that says why. If there is nothing else to convert, this library's own
    modules that have no rule get `optimizer`, in place.

    Args:
        model: The model, which is changed in place. If it is itself an embedding, use the result.
        optimizer: The update rule of the tables.
        skip: Names of modules to leave alone, with everything under them.
        device: Where the tables go. By default they stay where they are.
        mesh, process_group, gradient_reduction, backend: As in `TPUEmbedding`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.EmbeddingBag(1000, 16), torch.nn.Linear(16, 1))
        >>> te.convert(model, te.Adagrad(0.1))[0]
        EmbeddingBag(1000, 16, mode='mean', optimizer=Adagrad)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module. Received: {type(model)}")
    check_rule(optimizer)
    keywords = drop_ins.placement_keywords(mesh, process_group, gradient_reduction, backend)
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped(modules, skip)
    chosen, refusals = _choose(modules, skipped, optimizer)
    own, own_refusals = _choose_own(modules, skipped, is_alone=not chosen) if optimizer else ([], [])
    refusals += own_refusals
    if not chosen and not own:
        reasons = " ".join(refusals) or "It has no nn.Embedding or nn.EmbeddingBag outside skip."
        raise ValueError(f"convert found nothing to convert in {type(model).__name__}. {reasons}")
    for refusal in refusals:
        warn(refusal)

    # Every table is made before the model changes, so that a failure leaves it as it was.
    if own and optimizer:
        weights = [next(iter(holders.values())).weight for holders in own]
        placements = [place(drop_ins.device_for(weight, device, mesh), **keywords) for weight in weights]
        collections = [late_rule.with_rule(holders, optimizer, where) for holders, where in zip(own, placements)]
        for holders, collection in zip(own, collections):
            late_rule.hand_over(holders, collection)
        return model

    tables: dict[int, TableRef] = {}
    for name, module in chosen.items():
        if id(weight := module.weight) not in tables:
            placement = place(drop_ins.device_for(weight, device, mesh), **keywords)
            like = weight
            if optimizer is None and weight.device != placement.runtime.device:
                like = nn.Parameter(weight.detach().to(placement.runtime.device), weight.requires_grad)
            name = name or type(module).__name__
            tables[id(weight)] = drop_ins.make_table(name, weight.shape, weight, like, optimizer, placement)

    swapped = {id(module): _drop_in_for(module, tables[id(module.weight)]) for module in chosen.values()}
    for parent in [*modules.values(), *swapped.values()]:
        for key, child in parent._modules.items():
            parent._modules[key] = swapped.get(id(child), child)
    return swapped.get(id(model), model)  # type: ignore[return-value]


def _skipped(modules: dict[str, nn.Module], skip: Iterable[str]) -> set[int]:
    skipped: set[int] = set()
    for name in [skip] if isinstance(skip, str) else skip:
        if not isinstance(name, str) or name not in modules:
            known = [key for key, module in modules.items() if isinstance(module, _STOCK)]
            raise ValueError(f"skip names {name!r}, which is no module. The embeddings are {_checks.show(known)}.")
        skipped.update(map(id, modules[name].modules()))
    return skipped


def _choose(modules: dict[str, nn.Module], skipped: set[int], rule: Rule | None) -> tuple[dict[str, Any], list[str]]:
    """The modules to convert, each under one name, and a sentence for each that must stay."""
    reasons = {
        name: _obstacle(module, rule)
        for name, module in modules.items()
        if isinstance(module, _STOCK) and not isinstance(module, TableModule) and id(module) not in skipped
    }
    able = {name for name, reason in reasons.items() if reason is None}
    other_holders = defaultdict(list)
    for name, module in modules.items():
        for key, parameter in module._parameters.items():
            if name not in able or key != WEIGHT:
                other_holders[id(parameter)].append(f"{name}.{key}".lstrip("."))

    chosen: dict[int, tuple[str, nn.Module]] = {}
    refusals = []
    for name, reason in reasons.items():
        if reason is None and (holders := other_holders.get(id(modules[name].weight))):
            reason = f"its weight is tied to {holders[0]!r}, which is not converted."
        if reason is None:
            chosen.setdefault(id(modules[name]), (name, modules[name]))
        else:
            refusals.append(f"convert leaves {name!r} alone: {reason}")
    return dict(chosen.values()), refusals


def _choose_own(
    modules: dict[str, nn.Module], skipped: set[int], *, is_alone: bool
) -> tuple[list[late_rule.Holders], list[str]]:
    """This library's modules that are to get the rule. Beside modules to convert, having none may be on purpose."""
    groups = late_rule.without_rule(modules, skipped)
    if groups and not is_alone:
        names = _checks.show([name for holders in groups for name in holders])
        return [], [f"convert leaves {names} with no rule, as they were made. To give them one, call it again."]
    reasons = [(holders, late_rule.obstacle(holders, modules)) for holders in groups]
    refusals = [f"convert leaves {next(iter(holders))!r} alone: {reason}" for holders, reason in reasons if reason]
    return [holders for holders, reason in reasons if not reason], refusals


def _obstacle(module: Any, rule: Rule | None) -> str | None:
    stock = nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
    if type(module).forward is not stock.forward or "forward" in module.__dict__:
        return f"{type(module).__name__} has its own forward."
    weight = module._parameters.get(WEIGHT)
    if type(weight) is not nn.Parameter:
        return "its weight is not an ordinary Parameter."
    if not weight.numel():
        return "its table is empty."
    if rule and _torch_compat.has_gradient_hooks(weight):
        return "its weight has a gradient hook, which row gradients would pass by."
    return drop_ins.unsupported_option(module, rule, weight.dtype)


def _drop_in_for(module: Any, ref: TableRef) -> TableModule:
    """A drop-in with the attributes of `module`. They share hook dicts, so that hook handles still work."""
    new = empty_drop_in(type(module))
    new.__dict__.update(module.__dict__)
    for registry in ("_parameters", "_buffers", "_modules"):
        new.__dict__[registry] = copy.copy(module.__dict__[registry])
    _torch_compat.rebind_load_hooks(new)
    if ref.table.shared.name != WEIGHT:
        del new._parameters[WEIGHT]
    hold_table(new, ref)
    drop_ins.note_padding(new)
    if ref.table.parameter is not module.weight:
        refuse_gradients_of(module.weight, ref)
    return new


def empty_drop_in(stock: type) -> drop_ins.DropIn:
    return object.__new__(drop_ins.drop_in_class(stock))
