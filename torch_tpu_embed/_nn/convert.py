"""`convert`: swaps the drop-ins into an existing model."""

import copy
import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from torch_tpu_embed import _checks
from torch_tpu_embed._distributed.placement import Device, place
from torch_tpu_embed._engine.table import Table
from torch_tpu_embed._nn import drop_ins
from torch_tpu_embed._nn.table_module import TableModule, retire
from torch_tpu_embed._plan import WEIGHT
from torch_tpu_embed._rules import Rule, check_rule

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
    replaced safely stays, with a warning that says why.

    Args:
        model: The model, which is changed in place. If it is itself an embedding, use the result.
        optimizer: The update rule of the tables.
        skip: Names of modules to leave alone, with everything under them.
        device: Where the tables go. By default they stay where they are. The later keywords are
            `TPUEmbedding`'s.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module. Received: {type(model)}")
    check_rule(optimizer)
    keywords = drop_ins.placement_keywords(mesh, process_group, gradient_reduction, backend)
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen, refusals = _choose(modules, _skipped(modules, skip), optimizer)
    if not chosen:
        reasons = " ".join(refusals) or "It has no nn.Embedding or nn.EmbeddingBag outside skip."
        raise ValueError(f"convert found nothing to convert in {type(model).__name__}. {reasons}")
    for refusal in refusals:
        warnings.warn(refusal, stacklevel=2)

    # Every table is made before the model changes, so that a failure leaves it as it was.
    tables: dict[int, Table] = {}
    for name, module in chosen.items():
        if id(weight := module.weight) not in tables:
            placement = place(drop_ins.home_of(weight, device, mesh), **keywords)
            values, like = nn.init.normal_ if weight.is_meta else weight, weight
            if optimizer is None and weight.device != placement.device:
                like = nn.Parameter(weight.detach().to(placement.device), weight.requires_grad)
            name = name or type(module).__name__
            tables[id(weight)] = drop_ins.make_table(name, weight.shape, values, like, optimizer, placement)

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


def _obstacle(module: Any, rule: Rule | None) -> str | None:
    stock = nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
    if type(module).forward is not stock.forward or "forward" in module.__dict__:
        return f"{type(module).__name__} has its own forward."
    weight = module._parameters.get(WEIGHT)
    if type(weight) is not nn.Parameter:
        return "its weight is not an ordinary Parameter."
    if not weight.numel():
        return "its table is empty."
    if rule and (weight._backward_hooks or weight._post_accumulate_grad_hooks):  # type: ignore[attr-defined]
        return "its weight has a gradient hook, which row gradients would pass by."
    return drop_ins.unsupported_option(module, rule, weight.dtype)


def _drop_in_for(module: Any, table: Table) -> TableModule:
    """A drop-in with the attributes of `module`. They share hook dicts, so that hook handles still work."""
    new = _new_drop_in(type(module))
    new.__dict__.update(module.__dict__)
    for registry in ("_parameters", "_buffers", "_modules"):
        new.__dict__[registry] = copy.copy(module.__dict__[registry])
    for hook in new._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(new)  # type: ignore[attr-defined]
    if table.handle.rule:
        del new._parameters[WEIGHT]
    new._hold(table)
    if table.handle.parameter is not module.weight:
        retire(module.weight, table)
    if module.weight.is_meta and table.handle.rule:
        new._fill_padding_idx_with_zero()
    return new


def _new_drop_in(stock: type) -> drop_ins.DropIn:
    return object.__new__(_drop_in_class(stock))


@functools.cache
def _drop_in_class(stock: type) -> type:
    """For a user's subclass, a class that keeps its methods."""
    base = drop_ins.Embedding if issubclass(stock, nn.Embedding) else drop_ins.EmbeddingBag
    if stock in _STOCK:
        return base

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _new_drop_in, (stock,), self.__getstate__()

    return type(stock.__name__, (stock, base), {"__reduce_ex__": reduce})
