"""A checkpoint's folder, on a disk or in any fsspec store.

Only calls that take a path literally are used: fsspec's `rm`, `mv` and `cat` would expand glob characters.
"""

import contextlib
import errno
import os
import pathlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from torch_tpu_embed import _checks
from torch_tpu_embed._compiled import threads

Path = str | os.PathLike[str]

_COLLAPSED_URL = re.compile(r"(?:^|/|::)(?P<protocol>\w+):/")
_CHAINED_STORE = re.compile(r"(?:^|::)(?:s3a?|gs|gcs|file|local|memory)://.*::")  # none of these wraps another
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}  # by protocol
_REMOVALS_AT_ONCE = 32


class Entry(NamedTuple):
    bytes: int
    is_link: bool


class Folder:
    """A folder of a store in which a file that is written in one request appears whole or not at all.

    Names are relative to the folder, and "" is the folder itself. Whatever the store raises becomes an `OSError`
    that names the file.

    Attributes:
        may_publish_late: A request to publish was sent. Even one that failed may take effect later.
    """

    def __init__(self, store: fsspec.AbstractFileSystem, root: str) -> None:
        self._store, self._root = store, root
        # Some releases of gcsfs split a range among requests, of which those past the file's end fail.
        self._read_options = {"concurrency": 1} if "gcs" in store.protocol else {}
        self.may_publish_late = False

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name) if name else self._root

    def describe(self, name: str = "") -> str:
        return self._store.unstrip_protocol(self._path(name))

    def identity(self) -> str:
        """What is the same for all ways to name the folder."""
        return self.describe().rstrip("/")

    def check(self) -> None:
        """Refuses a place that cannot hold a checkpoint."""
        self._store.invalidate_cache()
        if self._is_file():
            raise NotADirectoryError(
                f"{self.describe()} is a file, but a checkpoint is a folder. Pass a folder's path."
            )

    def _is_file(self) -> bool:
        return self._store.isfile(self._root)

    def listing(self, name: str = "") -> dict[str, Entry]:
        """The entries of a folder, which need not exist."""
        self._store.invalidate_cache()  # other processes write here
        try:
            with self._naming(name):
                entries = self._store.ls(self._path(name), detail=True)
        except FileNotFoundError:
            return {}
        return {
            posixpath.basename(one["name"].rstrip("/")): Entry(one["size"], one.get("islink") or one["type"] == "link")
            for one in entries
        }

    def read(self, name: str, limit: int) -> bytes:
        """At most `limit` bytes from the start of a file."""
        with self._naming(name):  # s3fs takes a version second, so the range goes by name
            return self._store.cat_file(self._path(name), start=0, end=limit, **self._read_options)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | Exception]:
        """The bytes of each `(name, start, stop)`, which remote stores fetch concurrently."""
        names, starts, stops = zip(*ranges)
        with self._naming(names[0]):
            return self._store.cat_ranges([self._path(name) for name in names], list(starts), list(stops))

    def create(self, name: str) -> None:
        with self._naming(name):
            self._store.makedirs(self._path(name), exist_ok=True)

    def write(self, name: str, data: bytes) -> None:
        with self._naming(name):
            self._store.pipe_file(self._path(name), data)

    def publish(self, name: str, data: bytes, scratch: str) -> None:
        """Replaces a file in one step. `scratch` is a name that may be used on the way."""
        if (entry := self.listing().get(name)) and entry.is_link:  # a write would go through it
            self.remove(name)
        self.may_publish_late = True
        self.write(name, data)

    def remove(self, name: str) -> None:
        """Removes a file, or a link itself."""
        with contextlib.suppress(FileNotFoundError), self._naming(name):
            self._store.rm_file(self._path(name))

    def remove_all(self, names: Sequence[str]) -> None:
        """Removes files, many at a time, unless the store has only one connection."""
        has_one_connection = not {"ftp", "sftp"}.isdisjoint(_protocols(self._store))
        threads.run(self.remove, names, 1 if has_one_connection else _REMOVALS_AT_ONCE)

    def remove_empty_folder(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._naming(name):
            if self._store.isdir(self._path(name)):  # in an object store it went with its last file
                self._store.rmdir(self._path(name))

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        """A store's errors seldom name the file, and those of gcsfs and botocore are not all `OSError`s."""
        try:
            yield
        except OSError as error:
            kind = type(error) if type(error).__module__ == "builtins" else OSError
            raise kind(error.errno or errno.EIO, error.strerror or _text(error), self.describe(name)) from error
        except Exception as error:
            raise OSError(errno.EIO, _text(error), self.describe(name)) from error


def _protocols(store: fsspec.AbstractFileSystem) -> Sequence[str]:
    return [store.protocol] if isinstance(store.protocol, str) else store.protocol


def _text(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


class BucketFolder(Folder):
    """A folder on S3 or in Google Cloud Storage."""

    def check(self) -> None:
        """Both stores answer alike for a missing file and a missing bucket, which must not read as a first start."""
        bucket, key, _ = self._store.split_path(self._path("file"))
        if not self._root or not key.endswith("file"):
            raise ValueError(f"{self.describe()} is not a folder's URL. It needs a bucket, and takes no version.")
        if key.startswith("/") and "s3" in self._store.protocol:  # s3fs writes to `/run`, but lists `run`
            raise ValueError(f"{self.describe()} is not a folder's URL. Put only one slash after the bucket.")
        self._store.invalidate_cache()
        try:
            with self._naming(""):
                self._find_bucket(bucket, key)
        except FileNotFoundError as error:
            raise OSError(
                f"The bucket {bucket!r} of {self.describe()} does not exist. Correct its name, or create it first."
            ) from error
        super().check()

    def _is_file(self) -> bool:
        """Older gcsfs takes the empty object `run/`, which the console makes for a folder, for a file `run`."""
        with contextlib.suppress(Exception):  # as `isfile` does: the next request reports a store that fails
            found = self._store.info(self._root)
            return found["type"] == "file" and not found["name"].endswith("/")
        return False

    def _find_bucket(self, bucket: str, key: str) -> None:
        """Raises `FileNotFoundError` if there is none. It needs no right beyond those to use the folder."""
        if "s3" in self._store.protocol:
            with contextlib.suppress(PermissionError):  # only a bucket that exists can refuse
                self._store.call_s3("head_bucket", Bucket=bucket)  # older s3fs's `info` misses an empty bucket
        else:  # gcsfs's `info` misses an empty bucket whose settings the user may not read
            self._store.ls(bucket, prefix=key)

    def read(self, name: str, limit: int) -> bytes:
        try:
            return super().read(name, limit)
        except FileNotFoundError:
            raise
        except OSError:
            with contextlib.suppress(Exception):
                self._store.invalidate_cache()
                if self._store.size(self._path(name)) == 0:  # both stores refuse any range of an empty file
                    return b""
            raise

    def create(self, name: str) -> None:
        """Does nothing: a folder comes with its first file, and s3fs's `makedirs` can create a bucket."""


class DiskFolder(Folder):
    """A folder on a disk, where a write can be cut short, or lost with the power."""

    def describe(self, name: str = "") -> str:
        return self._path(name)

    def identity(self) -> str:
        return os.path.realpath(self._root)

    def read(self, name: str, limit: int) -> bytes:
        with self._finding_dead_links(name):
            return super().read(name, limit)

    def create(self, name: str) -> None:
        with self._finding_dead_links(name):
            super().create(name)

    @contextlib.contextmanager
    def _finding_dead_links(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            path = pathlib.Path(self._path(name))
            for link in (path, *path.parents):
                if link.is_symlink() and not link.exists():  # which must not read as a first start
                    raise ValueError(
                        f"{link} is a link to {link.readlink()}, which does not exist. Restore that or remove the link."
                    ) from None
            raise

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
    if re.match(r"(?!file:)\w+://", str(path)) and text != str(path):  # cloudpathlib's gives a local cache's path
        raise TypeError(f"Pass a URL as a str, not as a {type(path).__name__}: {str(path)!r}")
    if not isinstance(text, str):
        raise TypeError(f"path must be a folder's path or URL, as a str or a Path. Received: {_checks.show(path)}")
    if not text:
        raise ValueError("path is empty. Name a folder, or pass '.' for the current one.")
    store, root = _open_url(text) if "://" in text else (LocalFileSystem(), _local_path(text))
    is_bucket = _protocols(store)[0] in _EXTRAS
    kind = DiskFolder if isinstance(store, LocalFileSystem) else BucketFolder if is_bucket else Folder
    folder = kind(store, root)
    folder.check()
    return folder


def _open_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The store itself. A wrapper would hide its kind, and a cache could serve a manifest that has been replaced."""
    if _CHAINED_STORE.search(url):
        raise ValueError(f"fsspec would drop the end of {url!r}, from '::' on. Choose a name without '::'.")
    try:
        store, root = fsspec.core.url_to_fs(url)
    except FileNotFoundError as error:  # such as an archive's, which must not read as a first start
        raise OSError(f"The store of {url} cannot be opened: {error}") from error
    except ImportError as error:
        if extra := _EXTRAS.get(url.partition("://")[0].rpartition("::")[2]):
            raise ImportError(f"{url} needs the {extra} extra: pip install 'torch-tpu-embed[{extra}]'") from error
        raise
    while isinstance(store, CachingFileSystem | DirFileSystem):
        store, root = store.fs, store._join(root) if isinstance(store, DirFileSystem) else store._strip_protocol(root)
    return store, root


def _local_path(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    for match in _COLLAPSED_URL.finditer(text):
        if match["protocol"] in fsspec.available_protocols():
            slashes = "///" if match["protocol"] == "file" else "//"
            url = f"{match['protocol']}:{slashes}{text[match.end() :]}"
            raise ValueError(
                f"{text!r} would be a folder on this machine's disk. pathlib and os.path.normpath drop a slash from "
                f"a URL, so pass it as a str: {url!r}. If you do mean the disk, pass {'file://' + path!r}."
            )
    return path
