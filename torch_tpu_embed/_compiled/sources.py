"""A digest of the source files that a compiled function can draw on.

Numba notices a change only to a function's own file. But it compiles in the functions, constants and code generators
that the file imports, so the digest follows the imports.
"""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch_tpu_embed._compiled import process

_PACKAGE = Path(__file__).parents[1]


class _Source(NamedTuple):
    digest: bytes
    imports: frozenset[Path]  # the package's files that it imports, inside functions too


def digest(*files: Path) -> str | None:
    """The digest of `files` and of all that they import from the package, directly or not.

    It is None if a file has changed since the package was imported, as in an upgrade under a running process. The
    code in memory may then be older than the file.
    """
    found: dict[Path, _Source] = {}
    waiting = set(files)
    try:
        while waiting:
            file = waiting.pop()
            found[file] = _read(file)
            waiting |= found[file].imports - found.keys()
        if any(file.stat().st_ctime > process.IMPORTED_AT for file in found):
            return None
    except (OSError, SyntaxError):  # The sources are not installed, or are being replaced.
        return None
    return hashlib.sha256(b"".join(found[file].digest for file in sorted(found))).hexdigest()


@functools.cache
def _read(file: Path) -> _Source:
    text = file.read_bytes()
    return _Source(hashlib.sha256(text).digest(), frozenset(_imports(ast.parse(text), file)))


def _imports(node: ast.AST, file: Path) -> Iterator[Path]:
    if isinstance(node, ast.Import):
        yield from filter(None, (_file_of(_PACKAGE.parent, name.name) for name in node.names))
    elif isinstance(node, ast.ImportFrom):
        root, module = file.parents[node.level - 1] if node.level else _PACKAGE.parent, node.module or ""
        for name in node.names:  # Each is a module, or else something inside one.
            if found := _file_of(root, f"{module}.{name.name}") or _file_of(root, module):
                yield found
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child, file)


def _file_of(root: Path, module: str) -> Path | None:
    """The file of a module of the package. Any other module has none."""
    path = root.joinpath(*module.split("."))
    if not path.is_relative_to(_PACKAGE):
        return None
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)
