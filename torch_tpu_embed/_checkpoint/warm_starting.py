"""`warm_start`: loads what fits of a checkpoint into a model that has grown or changed since."""

import dataclasses
import functools
from collections.abc import Mapping

from torch import nn

from torch_tpu_embed import _checks
from torch_tpu_embed._checkpoint.folder import Path
from torch_tpu_embed._checkpoint.loading import fill_model
from torch_tpu_embed._checkpoint.manifest import Manifest
from torch_tpu_embed._checkpoint.matching import Targets, listed, match_shared
from torch_tpu_embed._checkpoint.state import ModelState
from torch_tpu_embed._modules.table_module import table_ref
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._torch_compat import never_compiled


@never_compiled
def warm_start(model: nn.Module, path: Path, *, rename: Mapping[str, str] | None = None) -> dict[str, str]:
    """Streams into `model` what a checkpoint has under the same keys, on any devices and backend.

    A larger table keeps its own values in its new rows, and another dtype is cast. Slots load where the rule is of
    the same kind, and start afresh otherwise. Rates stay the model's. Everything is checked before anything changes.
    Under `torch.distributed` every rank must call.

    Args:
        model: Any module. It is filled in place.
        path: The checkpoint's folder, or its fsspec URL.
        rename: Maps prefixes of the checkpoint's keys to those of the model's. A prefix ends at a dot, and the longest
            that fits a key counts. To leave something out, rename it to a name that the model lacks.

    Returns:
        For each key of either side: "loaded", "grown", "weights only" (the table has another kind of rule, whether or
        not it has also grown), "new" (only the model has it) or "unused" (only the checkpoint has it).

    Raises:
        FileNotFoundError: `path` holds no checkpoint.
        ValueError: The checkpoint is damaged or no key matches; or the model has fewer rows, another shape, other
            `keys`, a resized `Hashed` table or a dtype that a saved value would overflow.

    Example:
        >>> te.save(torch.nn.ModuleDict({"movies": te.Embedding(1000, 16, optimizer=te.Adagrad(0.1))}), "run")
        >>> tables = {"movies": te.Embedding(1200, 16, optimizer=te.Adagrad(0.1)), "shops": te.Embedding(50, 16)}
        >>> te.warm_start(torch.nn.ModuleDict(tables), "run")
        {'movies.weight': 'grown', 'shops.weight': 'new'}
    """
    targets, _ = fill_model(model, path, functools.partial(_match, rename))
    return targets.outcomes


def _match(rename: Mapping[str, str] | None, state: ModelState, saved: Manifest) -> Targets:
    old_keys, own_keys = _old_keys(list(saved.model), _prefixes(rename)), dict.fromkeys(state.keys())
    if own_keys.keys().isdisjoint(old_keys):
        raise ValueError(
            f"no key matches. It has {listed(list(old_keys))}, and the model has {listed(list(own_keys))}. Map the "
            "checkpoint's prefixes to the model's with rename."
        )
    renamed = dataclasses.replace(
        saved,
        model={key: saved.model[old] for key, old in old_keys.items() if key in own_keys},
        features={key: saved.features[old] for key, old in old_keys.items() if old in saved.features},
        keys={key: saved.keys[old] for key, old in old_keys.items() if old in saved.keys},
    )
    _refuse_renumbered_tables(state, renamed, old_keys)
    targets = match_shared(state, renamed, is_warm=True)
    for key, old in old_keys.items():
        if key not in own_keys:
            targets.outcomes[key if old in own_keys else old] = "unused"
    return targets


def _prefixes(rename: Mapping[str, str] | None) -> dict[str, str]:
    """`rename`, with the longest prefixes first, and a dot at the end of each that is not empty."""
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(isinstance(one, str) for pair in rename.items() for one in pair):
        raise TypeError(f"rename must be a dict from str to str. Received: {_checks.show(rename)}")

    def dotted(prefix: str) -> str:
        return prefix if not prefix or prefix.endswith(".") else f"{prefix}."

    return dict(sorted(((dotted(old), dotted(new)) for old, new in rename.items()), key=lambda pair: -len(pair[0])))


def _old_keys(saved_keys: list[str], prefixes: dict[str, str]) -> dict[str, str]:
    """The checkpoint's keys, by the names that they get."""
    for prefix in prefixes:
        if not any(f"{key}.".startswith(prefix) for key in saved_keys):
            raise ValueError(f"rename has {prefix.removesuffix('.')!r}, which begins none of {listed(saved_keys)}.")
    old_keys: dict[str, str] = {}
    for old in saved_keys:
        prefix = next((prefix for prefix in prefixes if f"{old}.".startswith(prefix)), "")
        key = (prefixes.get(prefix, "") + f"{old}.".removeprefix(prefix))[:-1]
        if old_keys.setdefault(key, old) != old:
            raise ValueError(f"rename makes both {old_keys[key]!r} and {old!r} into {key!r}. Rename one of them too.")
    return old_keys


def _refuse_renumbered_tables(state: ModelState, saved: Manifest, old_keys: dict[str, str]) -> None:
    """Tables with no name are numbered by their features, so adding or removing one can give a table another's name."""
    refs = {key.removesuffix(f".{WEIGHT}"): table_ref(module) for key, module in state.modules.items()}
    refs = {name: ref for name, ref in refs.items() if not ref.collection.is_drop_in}
    prefixes = {name: name.removesuffix(ref.table.name) for name, ref in refs.items()}
    inputs_at = {prefixes[name]: ref.collection.inputs for name, ref in refs.items()}
    moves = {}
    for key, was_read_by in saved.features.items():
        name = key.removesuffix(f".{WEIGHT}")
        prefix = prefixes.get(name, name[: name.rfind(".") + 1])
        if (inputs := inputs_at.get(prefix)) is None:
            continue
        features = zip(inputs.structure.paths(), inputs.features)
        names = [prefix + one.table_name for path, one in features if path in was_read_by]
        if names and name not in names and (name in refs or f"{names[0]}.{WEIGHT}" in saved.model):
            moves[key] = names[0]
    if moves:
        in_the_way = {f"{name}.{WEIGHT}" for name in moves.values()} & saved.model.keys()
        moves = {key: f"unused.{key.removesuffix(f'.{WEIGHT}')}" for key in in_the_way} | moves
        rename = {old_keys[key].removesuffix(f".{WEIGHT}"): name for key, name in sorted(moves.items())}
        raise ValueError(
            "its tables have no names, and their features now read tables with other numbers. Pass "
            f"rename={rename}, and name each TableConfig from now on."
        )
