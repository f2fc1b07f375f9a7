"""A checkpoint's folder, on a disk or in any fsspec store.

Only calls that take a path literally are used: fsspec's `rm`, `mv` and `cat` would expand glob characters.
"""

import contextlib
import os
import posixpath
from collections.abc import Iterator, Sequence

import fsspec
from fsspec.implementations.local import LocalFileSystem

from torch_tpu_embed import _checks

Path = str | os.PathLike[str]


class Folder:
    """A folder of a store in which a file that is written in one request appears whole or not at all.

    Names are relative to the folder, and "" is the folder itself.
    """

    def __init__(self, store: fsspec.AbstractFileSystem, root: str) -> None:
        self._store, self._root = store, root

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name) if name else self._root

    def describe(self, name: str = "") -> str:
        return self._store.unstrip_protocol(self._path(name))

    def listing(self, name: str = "") -> dict[str, int]:
        """The size of each entry of a folder, which need not exist."""
        self._store.invalidate_cache()  # other processes write here
        try:
            entries = self._store.ls(self._path(name), detail=True)
        except FileNotFoundError:
            return {}
        return {posixpath.basename(entry["name"].rstrip("/")): entry["size"] for entry in entries}

    def read(self, name: str, limit: int) -> bytes:
        """At most `limit` bytes from the start of a file."""
        return self._store.cat_file(self._path(name), 0, limit)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | Exception]:
        """The bytes of each `(name, start, stop)`, which remote stores fetch concurrently."""
        names, starts, stops = zip(*ranges)
        return self._store.cat_ranges([self._path(name) for name in names], list(starts), list(stops))

    def create(self, name: str) -> None:
        self._store.makedirs(self._path(name), exist_ok=True)

    def write(self, name: str, data: bytes) -> None:
        with self._naming(name):
            self._store.pipe_file(self._path(name), data)

    def publish(self, name: str, data: bytes, scratch: str) -> None:
        """Replaces a file in one step. `scratch` is a name that may be used on the way."""
        self.write(name, data)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._store.rm_file(self._path(name))

    def remove_empty_folder(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self._store.isdir(self._path(name)):  # in an object store it went with its last file
                self._store.rmdir(self._path(name))

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        """The error of a failed write, as on a full disk, does not say which file it was."""
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), self.describe(name)) from error


class DiskFolder(Folder):
    """A folder on a disk, where a write can be cut short, or lost with the power."""

    def describe(self, name: str = "") -> str:
        return self._path(name)

    def write(self, name: str, data: bytes) -> None:
        with self._naming(name), open(self._path(name), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def publish(self, name: str, data: bytes, scratch: str) -> None:
        self.write(scratch, data)
        self._flush_entries(posixpath.dirname(scratch))
        os.replace(self._path(scratch), self._path(name))
        self._flush_entries("")

    def _flush_entries(self, name: str) -> None:
        with contextlib.suppress(OSError):  # Windows and some network file systems cannot
            descriptor = os.open(self._path(name), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def open_folder(path: Path) -> Folder:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"path must be a folder's path or URL, as a str or a Path. Received: {_checks.show(path)}")
    if not text:
        raise ValueError("path is empty. Name a folder, or pass '.' for the current one.")
    if "://" in text:
        store, root = fsspec.core.url_to_fs(text)
    else:
        store, root = LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
    folder = (DiskFolder if isinstance(store, LocalFileSystem) else Folder)(store, root)
    if store.isfile(root):
        raise NotADirectoryError(f"{folder.describe()} is a file, but a checkpoint is a folder. Pass a folder's path.")
    return folder
