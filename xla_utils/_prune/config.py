"""Feeds and fetches: the inputs and outputs of a cut."""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence

import torch


@dataclasses.dataclass(frozen=True)
class Feed:
    """A value of the graph that the caller supplies instead.

    Args:
        node_name: A node's name; a module's path, for that module's result; or "output", for the model's own.
        output_index: Which of several results. Those of a module or of the model are flattened first.
        name: A label for messages.
        shape: The shape to check on every call, in which None allows any size.
        dtype: The dtype to check on every call.

    Example:
        >>> Feed("encoder.layers.0", shape=[None, 16]).shape
        (None, 16)
    """

    node_name: str
    output_index: int = 0
    name: str = ""
    shape: Sequence[int | None] | None = None
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if isinstance(self.shape, list | torch.Size):
            object.__setattr__(self, "shape", tuple(self.shape))


@dataclasses.dataclass(frozen=True)
class Fetch:
    """A value of the graph to return, as it is just after its node or module has run.

    Args:
        node_name: A node's name; a module's path, for that module's result; or "output", for the model's own.
        output_index: Which of several results. Those of a module or of the model are flattened first.
        name: A label, which no other fetch may have.

    Example:
        >>> Fetch("output", 1)
        Fetch(node_name='output', output_index=1, name='')
    """

    node_name: str
    output_index: int = 0
    name: str = ""


@dataclasses.dataclass(frozen=True)
class Config:
    """Where to cut a graph.

    Args:
        feeds: The values to supply, in argument order.
        fetches: The values to return, in result order.

    Example:
        >>> Config(fetches=[Fetch("user_tower")]).feeds
        ()
    """

    feeds: Sequence[Feed] = ()
    fetches: Sequence[Fetch] = ()

    def __post_init__(self) -> None:
        for field in ("feeds", "fetches"):
            entries = getattr(self, field)
            if isinstance(entries, str) or not isinstance(entries, Iterable):
                raise ValueError(f"{field} must be a list, got {entries!r}")
            object.__setattr__(self, field, tuple(entries))


def validate_config(config: Config) -> None:
    """Raise `ValueError` if `config` could not be right for any graph.

    Args:
        config: The feeds and fetches to check. `prune` and `export_stablehlo` check theirs too.

    Example:
        >>> validate_config(Config(feeds=[Feed("table")]))
        Traceback (most recent call last):
        ValueError: fetches must be specified: list at least one Fetch
    """
    if not isinstance(config, Config):
        raise ValueError(f"expected a Config, got {config!r}")
    _validate_entries(config.feeds, Feed)
    for feed in config.feeds:
        _validate_signature(feed)
    _validate_entries(config.fetches, Fetch)
    if not config.fetches:
        raise ValueError("fetches must be specified: list at least one Fetch")


def _validate_entries(entries: Sequence[Feed | Fetch], cls: type[Feed] | type[Fetch]) -> None:
    kind = cls.__name__.lower()
    names: set[str] = set()
    for entry in entries:
        if not isinstance(entry, cls):
            raise ValueError(f"each {kind} must be a {cls.__name__}, got {entry!r}")
        if not isinstance(entry.node_name, str) or not entry.node_name:
            raise ValueError(f"node_name must be non-empty text, such as node.name: {entry}")
        if not _is_count(entry.output_index):
            raise ValueError(f"output_index must be positive or 0: {entry}")
        if not isinstance(entry.name, str):
            raise ValueError(f"name must be a string: {entry}")
        if entry.name in names:
            raise ValueError(f"duplicate {kind} name {entry.name!r}: rename one")
        if entry.name:
            names.add(entry.name)
    for name in sorted(names):
        if f"{name}_data" in names:
            raise ValueError(f"conflicting {kind} name: {name!r} reserves {name + '_data'!r}; rename one")


def _validate_signature(feed: Feed) -> None:
    shape = () if feed.shape is None else feed.shape
    if not isinstance(shape, tuple) or not all(size is None or _is_count(size) for size in shape):
        raise ValueError(f"shape must list sizes of 0 or more, or None for any size: {feed}")
    if feed.dtype is not None and not isinstance(feed.dtype, torch.dtype):
        raise ValueError(f"dtype must be a torch.dtype: {feed}")


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
