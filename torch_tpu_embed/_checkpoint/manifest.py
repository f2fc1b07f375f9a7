"""The manifest: what a checkpoint holds, and in which files."""

import hashlib
import json
import math
import re
import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torch_tpu_embed import _checks
from torch_tpu_embed._checkpoint.folder import Folder

# Version 2 added tables with keys. A checkpoint that has none is still written as version 1.
FORMAT, VERSION = "torch-tpu-embed", 2
NAME = "te-manifest.json"
MAX_BYTES = 256 << 20
DATA_FOLDER = re.compile(r"te-data-[0-9a-f]{16}")
DATA_FILE = re.compile(r"[0-9]+-[0-9]+\.safetensors")

# The dtypes that every safetensors release knows, with its codes for them. The rest are stored as bytes.
NATIVE_DTYPES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
}
_BYTE_DTYPES = ["uint16", "uint32", "uint64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"]
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in [*NATIVE_DTYPES, *_BYTE_DTYPES]}

# What Python and torch raise on meeting JSON of an unexpected form.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RuntimeError)

Node = Any  # a value in its JSON form


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class File(NamedTuple):
    bytes: int
    sha256: str


class Chunk(NamedTuple):
    """`rows` rows of an array, from row `first` on and the array's stride apart, as one tensor of `file`."""

    file: str
    first: int
    rows: int


@dataclass
class Array:
    """A tensor, stored as a matrix whose rows run along its last axis. A vector is one column."""

    dtype: str
    shape: list[int]
    stride: int = 1
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def width(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // max(self.width, 1)

    @property
    def row_bytes(self) -> int:
        return self.width * DTYPES[self.dtype].itemsize


@dataclass
class SavedTable:
    """A table with a rule. `weight` and `slots` give the numbers of arrays."""

    weight: int
    rule: str
    slots: dict[str, int]
    group: Node
    rate_is_callable: bool
    steps: int | None = None  # only where the rule counts them


class SavedHashed(NamedTuple):
    seed: int


class SavedVocabulary(NamedTuple):
    """The first three give the numbers of arrays, which hold the fields of a `KeyState`."""

    keys: int
    last_seen: int
    waiting: int
    seed: int
    clock: int
    shards: int


SavedKeys = SavedHashed | SavedVocabulary
_KINDS_OF_KEYS: dict[str, type[SavedKeys]] = {"Hashed": SavedHashed, "Vocabulary": SavedVocabulary}


def kind_of(keys: SavedKeys) -> str:
    return next(name for name, kind in _KINDS_OF_KEYS.items() if isinstance(keys, kind))


@dataclass
class Manifest:
    folder: str
    files: dict[str, File]
    arrays: list[Array]
    tables: list[SavedTable]
    model: dict[str, Node]
    extra: Node
    features: dict[str, list[str]] = field(default_factory=dict)  # of the tables that have no name of their own
    keys: dict[str, SavedKeys] = field(default_factory=dict)  # of the tables that have them, by their weight's key


def data_folder(token: int) -> str:
    return f"te-data-{token:016x}"


def new_token() -> int:
    return secrets.randbits(63)


def data_file(rank: int, number: int) -> str:
    return f"{rank:05}-{number:06}.safetensors"


def chunk_key(array: int, first: int) -> str:
    return f"{array}/{first}"


def render(manifest: Manifest) -> bytes:
    """One JSON object. Its first line gives the version, and its second the checksum of the rest."""
    contents = {
        **vars(manifest),
        "files": {name: file._asdict() for name, file in manifest.files.items()},
        "arrays": [vars(array) for array in manifest.arrays],
        "tables": [_render_table(table) for table in manifest.tables],
    }
    del contents["keys"]
    if manifest.keys:
        contents["keys"] = {key: [kind_of(keys), keys._asdict()] for key, keys in manifest.keys.items()}
    lines = [f' "{key}": {json.dumps(value, allow_nan=False)}' for key, value in contents.items()]
    data = _signed((",\n".join(lines) + "}\n").encode(), VERSION if manifest.keys else 1)
    if len(data) > MAX_BYTES:
        raise ValueError(
            f"The manifest would take {len(data)} bytes, and the limit is {MAX_BYTES}. Put the large lists and "
            "strings of extra into tensors."
        )
    return data


def _render_table(table: SavedTable) -> dict[str, Any]:
    return {key: value for key, value in vars(table).items() if key != "steps" or value is not None}


def _signed(body: bytes, version: int) -> bytes:
    head = f'{{"format": "{FORMAT}", "version": {version},\n "sha256": "{hashlib.sha256(body).hexdigest()}",\n'
    return head.encode() + body


def damaged(problem: str) -> ValueError:
    """Never a FileNotFoundError, on which a training script would start afresh."""
    return ValueError(f"The checkpoint is damaged: {problem}. Restore it from a copy, or load another.")


def read(folder: Folder) -> Manifest:
    """The folder's manifest, checked against its checksum and for consistency."""
    where = folder.describe(NAME)
    try:
        data = folder.read(NAME, MAX_BYTES + 1)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no checkpoint in {folder.describe()}: {where} does not exist.") from None
    if len(data) > MAX_BYTES:
        raise damaged(f"{where} is longer than {MAX_BYTES} bytes")
    try:
        contents = json.loads(data)
        version = contents["version"]
    except MALFORMED as error:
        raise damaged(f"{where} is not a JSON object with a version") from error
    if is_count(version) and version > VERSION:
        raise ValueError(
            f"{where} has format version {version}, but this release reads versions up to {VERSION}. "
            "Upgrade torch-tpu-embed."
        )
    if data != _signed(data.split(b"\n", 2)[-1], VERSION if "keys" in contents else 1):
        raise damaged(f"{where} does not match its checksum")
    try:
        manifest = _parse(contents)
        check(manifest)
    except MALFORMED as error:
        raise damaged(f"{where} is not a valid manifest ({type(error).__name__}: {error})") from error
    return manifest


def _parse(contents: dict[str, Any]) -> Manifest:
    return Manifest(
        folder=contents["folder"],
        files={name: File(file["bytes"], file["sha256"]) for name, file in contents["files"].items()},
        arrays=[
            Array(array["dtype"], array["shape"], array["stride"], [Chunk(*chunk) for chunk in array["chunks"]])
            for array in contents["arrays"]
        ],
        tables=[_parse_table(table) for table in contents["tables"]],
        model=dict(contents["model"].items()),
        extra=contents["extra"],
        features={key: list(paths) for key, paths in contents.get("features", {}).items()},
        keys={key: _KINDS_OF_KEYS[kind](**fields) for key, (kind, fields) in contents.get("keys", {}).items()},
    )


def _parse_table(table: dict[str, Any]) -> SavedTable:
    return SavedTable(
        table["weight"], table["rule"], table["slots"], table["group"], table["rate_is_callable"], table.get("steps")
    )


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def is_count(*values: object) -> bool:
    return all(type(value) is int and 0 <= value < 2**63 for value in values)


def check(manifest: Manifest) -> None:
    """Refuses names that could lead out of the folder, and chunks that miss a row or hold one twice."""
    _require(DATA_FOLDER.fullmatch(manifest.folder), f"{_checks.show(manifest.folder)} is not a data folder's name")
    for name, file in manifest.files.items():
        _require(DATA_FILE.fullmatch(name), f"{_checks.show(name)} is not a data file's name")
        _require(is_count(file.bytes), f"{name} has no size")
    for number, array in enumerate(manifest.arrays):
        _require(array.dtype in DTYPES, f"array {number} has the unknown dtype {_checks.show(array.dtype)}")
        _require(is_count(*array.shape, array.stride) and array.stride, f"array {number} has a bad shape or stride")
        _require(all(chunk.file in manifest.files for chunk in array.chunks), f"array {number} is in an unlisted file")
        _require(_is_covered(array), f"the chunks of array {number} do not hold each row once")
    for table in manifest.tables:
        numbers = [table.weight, *table.slots.values()]
        _require(is_count(*numbers) and max(numbers) < len(manifest.arrays), "a table names an unlisted array")
        _require(table.steps is None or is_count(table.steps), "a table has a bad count of steps")
    for key, keys in manifest.keys.items():
        _require(key in manifest.model and _are_keys_valid(keys, manifest.arrays), f"{key!r} has invalid keys")


def _are_keys_valid(keys: SavedKeys, arrays: list[Array]) -> bool:
    if isinstance(keys, SavedHashed):
        return type(keys.seed) is int and 0 <= keys.seed < 2**64
    if not is_count(*keys):
        return False
    by_row, last_seen, waiting = own = [arrays[number] for number in keys[:3]]
    shapes_fit = len(by_row.shape) == 1 and last_seen.shape == by_row.shape and waiting.shape[1:] == [3]
    return shapes_fit and all(array.dtype == "int64" for array in own)


def _is_covered(array: Array) -> bool:
    following: dict[int, int] = {}  # for each remainder of the stride, the first row that no chunk has held
    for _, first, rows in sorted(array.chunks, key=lambda chunk: chunk.first):
        if not is_count(first, rows) or not rows or first + (rows - 1) * array.stride >= array.rows:
            return False
        remainder = first % array.stride
        if first != following.get(remainder, remainder):
            return False
        following[remainder] = first + rows * array.stride
    return sum(chunk.rows for chunk in array.chunks) == array.rows
