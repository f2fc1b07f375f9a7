"""How an `EmbeddingOptimizer` shows its dense optimizer's groups and state.

An optimizer over `model.parameters()` holds the tables too. torch allows a Parameter in only one group, and
tools that walk the groups rely on that: they would clip a table twice, or lose its state. So these views leave the
tables to their own groups, and pass every change on to the dense optimizer, which stays as the user made it.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


class _View(MutableMapping[Any, Any]):
    """It reads and writes a dict, and is copied and pickled as one."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self._entries = entries

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._entries[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._entries[key]

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    def __or__(self, other: Mapping[Any, Any]) -> dict[Any, Any]:
        return {**self, **other}

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())


class _Group(_View):
    def __init__(self, group: dict[str, Any], tables: Container[int]) -> None:
        super().__init__(group)
        self._tables = tables

    def __getitem__(self, key: str) -> Any:
        value = self._entries[key]
        if key != "params":
            return value
        return WatchedList([p for p in value if id(p) not in self._tables], functools.partial(self.__setitem__, key))

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":  # The tables keep their places, by which the dense optimizer's own state is numbered.
            value = [p for p in value if id(p) not in self._tables]
            for index, parameter in enumerate(self._entries[key]):
                if id(parameter) in self._tables:
                    value.insert(index, parameter)
        self._entries[key] = value


def _reported(change: Any) -> Any:
    def method(self: "WatchedList", *arguments: Any, **keywords: Any) -> Any:
        result = change(self, *arguments, **keywords)
        self.on_change(self)
        return result

    return method


class WatchedList(list[Any]):
    """A list that is made anew for each reader, so a change to it would be lost. It is copied as a plain list."""

    def __init__(self, items: list[Any], on_change: Callable[[list[Any]], None]) -> None:
        super().__init__(items)
        self.on_change = on_change

    append, extend, insert, pop = map(_reported, (list.append, list.extend, list.insert, list.pop))
    remove, clear, sort, reverse = map(_reported, (list.remove, list.clear, list.sort, list.reverse))
    __setitem__, __delitem__, __iadd__ = map(_reported, (list.__setitem__, list.__delitem__, list.__iadd__))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


def without_tables(group: dict[str, Any], tables: Container[int]) -> Any:
    """A dense group as it is, or a view of it if it holds a Parameter whose identity is in `tables`."""
    return _Group(group, tables) if any(id(parameter) in tables for parameter in group["params"]) else group


class State(_View):
    """The dense optimizer's state. It lists no table's, since reading one can gather it, but gives it when asked."""

    def __init__(
        self, dense: dict[Tensor, Any], by_parameter: Mapping[int, Mapping[str, Any]], on_removal: Callable[[], None]
    ) -> None:
        """`on_removal` is called at an attempt to remove a table's slots."""
        super().__init__(dense)
        self._by_parameter, self._on_removal = by_parameter, on_removal

    def __delitem__(self, parameter: Tensor) -> None:
        if self._by_parameter.get(id(parameter)):
            self._on_removal()
        super().__delitem__(parameter)

    def clear(self) -> None:
        if any(self._by_parameter.values()):
            self._on_removal()
        self._entries.clear()

    def __getitem__(self, parameter: Tensor) -> Any:
        own, table = self._entries[parameter], self._by_parameter.get(id(parameter))
        if table is None:
            return own
        return ChainMap(own.maps[0] if isinstance(own, ChainMap) else own, table)  # type: ignore[arg-type]
