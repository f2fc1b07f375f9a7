"""The nesting of features: tuples, lists and dicts, flattened with dict keys sorted."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch_tpu_embed import _checks
from torch_tpu_embed._inputs.errors import hint_for_text

MAX_DEPTH = 32
MISMATCH = "The two structures don't have the same nested structure."


class Structure:
    """The containers of a feature configuration, without its leaves."""

    def __init__(self, value: Any, path: tuple[Any, ...] = ()) -> None:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"feature_config nests deeper than the limit of {MAX_DEPTH}. Flatten it.")
        self.path = "/".join(map(str, path))
        self.container: Any = None
        self.children: dict[Any, Structure] = {}
        self.order: list[Any] = []
        if isinstance(value, Mapping):
            self.container = type(value) if type(value).__name__ == "OrderedDict" else dict
            self.order = list(value)
        elif isinstance(value, list | tuple):
            self.container, self.order = type(value), list(range(len(value)))
        try:
            keys = sorted(self.order)
        except TypeError:
            raise ValueError(f"The keys {self.order} of feature_config must be of one sortable type.") from None
        self.children = {key: Structure(value[key], (*path, key)) for key in keys}

    def skeleton(self) -> Any:
        """The containers around leaves of None, from which an equal `Structure` can be made."""
        return self.unflatten([None] * len(self.paths()))

    def paths(self) -> list[str]:
        if self.container is None:
            return [self.path]
        return [path for child in self.children.values() for path in child.paths()]

    def outline(self) -> object:
        """A value whose `repr` tells this nesting from any other."""
        return [(key, child.outline()) for key, child in self.children.items()]

    def flatten(
        self, value: Any, what: str, *, exact: bool = False, optional: bool = False, pairs: bool = False
    ) -> list[Any]:
        """The leaves of `value`, which messages call `what`.

        A list may stand for a tuple unless `exact`, and None for a whole branch if `optional`. Two namedtuples with
        the same fields match by name. With `pairs`, a leaf may be a tuple or a list of two arrays.
        """
        if value is None and optional:
            return [None] * len(self.paths())
        if self.container is None:
            if hasattr(value, "shape"):
                return [value]
            is_pair = isinstance(value, list | tuple) and [hasattr(one, "shape") for one in value[:3]] == [True] * 2
            if isinstance(value, Mapping | list | tuple) and not (pairs and is_pair):
                problem = self._mismatch(what, "one tensor", f"a {type(value).__name__}")
                if what in ("features", "weights") and not isinstance(value, Mapping):
                    problem += " Convert a list with torch.tensor, or a list of bags with Ragged.from_lists."
                raise ValueError(problem + hint_for_text(value))
            return [value]
        self._match(value, what, exact)
        names = getattr(self.container, "_fields", None)
        if names and set(names) == set(getattr(value, "_fields", ())):
            value = [getattr(value, name) for name in names]
        leaves = []
        for key, child in self.children.items():
            leaves += child.flatten(value[key], what, exact=exact, optional=optional, pairs=pairs)
        return leaves

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        return self._fill(iter(leaves))

    def _fill(self, leaves: Iterator[Any]) -> Any:
        if self.container is None:
            return next(leaves)
        filled = {key: child._fill(leaves) for key, child in self.children.items()}
        if issubclass(self.container, dict):
            return self.container((key, filled[key]) for key in self.order)
        return getattr(self.container, "_make", self.container)(filled.values())

    def _match(self, value: Any, what: str, exact: bool) -> None:
        keyed = issubclass(self.container, dict)
        accepted = Mapping if keyed else self.container if exact else (list, tuple)
        if not isinstance(value, accepted):
            error = TypeError if isinstance(value, Mapping | list | tuple) else ValueError
            raise error(self._mismatch(what, f"a {self.container.__name__}", f"a {type(value).__name__}"))
        if keyed and set(value) != set(self.children):
            missing = [key for key in self.order if key not in value]
            extra = [key for key in value if key not in self.children]
            found = f"a dict that lacks {_checks.show(missing)} and adds {_checks.show(extra)}"
            raise ValueError(self._mismatch(what, f"the keys {_checks.show(self.order)}", found))
        if len(value) != len(self.children):
            raise ValueError(self._mismatch(what, f"{len(self.children)} entries", str(len(value))))

    def _mismatch(self, what: str, expected: str, found: str) -> str:
        where = repr(self.path) if self.path else "the top level"
        return f"{MISMATCH} At {where}, feature_config calls for {expected}, but the {what} hold {found}."
