"""Nested Python values as JSON, with their types, and with no pickle."""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._checkpoint.manifest import DTYPES, Node, dtype_name, is_count
from torch_tpu_embed._tensors.dtensors import is_dtensor
from torch_tpu_embed._tensors.wrapper import plain

MAX_DEPTH = 64
_EXACT_IN_JSON = 2**53

_SEQUENCES: dict[str, type] = {"tuple": tuple, "size": torch.Size, "set": set}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}


def encode(value: Any, where: str, add_tensor: Callable[[Tensor], int], depth: int = 0) -> Node:
    """The JSON form of `value`, which errors call `where`. `add_tensor` gives a tensor its array's number."""

    def inner(item: Any, step: str = "") -> Node:
        return encode(item, where + step, add_tensor, depth + 1)

    kind = type(value := plain(value, "save"))
    if depth > MAX_DEPTH:
        raise ValueError(f"{where[:80]}... is nested more than {MAX_DEPTH} deep, or holds itself. Flatten it.")
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < _EXACT_IN_JSON else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is list or kind in _SEQUENCES.values():
        items = [inner(item, f"[{index}]") for index, item in enumerate(value)]
        return items if kind is list else {_TAGS[kind]: items}
    if kind in _MAPPINGS.values():
        node = {_TAGS[kind]: [[inner(key), inner(item, f"[{_checks.show(key)}]")] for key, item in value.items()]}
        if (metadata := _torch_compat.module_metadata(value)) is not None:
            node["metadata"] = inner(metadata, "._metadata")
        return node
    if kind in (Tensor, nn.Parameter) or is_dtensor(value):
        return _encode_tensor(value, where, add_tensor)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.name in DTYPES and value.dtype.kind != "V":
        tensor = torch.from_numpy(np.array(value, value.dtype.name, order="C"))
        return {"ndarray" if kind is np.ndarray else "numpy_scalar": add_tensor(tensor)}
    raise TypeError(
        f"{where} is a {kind.__module__}.{kind.__qualname__}, which a checkpoint cannot hold. Use dicts, lists, "
        "tuples, tensors, numeric arrays, strings, numbers and None, as an object's state_dict() does."
    )


def _encode_tensor(tensor: Tensor, where: str, add_tensor: Callable[[Tensor], int]) -> Node:
    if tensor.is_meta:
        raise ValueError(f"{where} is on the meta device, so it has no values to save.")
    if tensor.is_nested or tensor.layout not in (torch.strided, torch.sparse_coo):
        raise TypeError(f"{where} is neither dense nor sparse COO, so a checkpoint cannot hold it. Convert it first.")
    if dtype_name(tensor.dtype) not in DTYPES:
        raise TypeError(f"{where} has dtype {tensor.dtype}, which a checkpoint cannot hold. Convert it first.")
    if not tensor.is_sparse:
        return {"tensor": add_tensor(tensor)}
    parts = [add_tensor(part) for part in _torch_compat.raw_coo_entries(tensor)]
    return {"sparse_coo": parts, "shape": list(tensor.shape), "coalesced": tensor.is_coalesced()}


def array_of(node: Node) -> int | None:
    """The number of the array, if `node` is a dense tensor."""
    return node["tensor"] if isinstance(node, dict) and is_count(node.get("tensor")) else None


def arrays_in(node: Node) -> set[int]:
    """The numbers of all arrays that `decode` would ask for."""
    numbers, nodes = set(), [node]
    while nodes:
        match nodes.pop():
            case list(items):
                nodes += items
            case {"tensor": number} | {"ndarray": number} | {"numpy_scalar": number}:
                if is_count(number):
                    numbers.add(number)
            case {"sparse_coo": list(parts)}:
                nodes += [{"tensor": number} for number in parts]
            case dict(entries):
                nodes += entries.values()
    return numbers


def decode(node: Node, get_tensor: Callable[[int], Tensor]) -> Any:
    """The inverse of `encode`."""
    if isinstance(node, list):
        return [decode(item, get_tensor) for item in node]
    match node:
        case None | bool() | int() | float() | str():
            return node
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"float": str(word)}:
            return float(word)
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"tensor": number}:
            return get_tensor(number)
        case {"ndarray": number}:
            return get_tensor(number).numpy()
        case {"numpy_scalar": number}:
            return get_tensor(number).numpy()[()]
        case {"sparse_coo": [indices, values], "shape": shape, "coalesced": coalesced}:
            parts = get_tensor(indices), get_tensor(values)
            return torch.sparse_coo_tensor(*parts, shape, device="cpu", check_invariants=True, is_coalesced=coalesced)
    for tag in node.keys() & _SEQUENCES.keys():
        return _SEQUENCES[tag](decode(node[tag], get_tensor))
    for tag in node.keys() & _MAPPINGS.keys():
        mapping = _MAPPINGS[tag](dict(decode(node[tag], get_tensor)))
        if "metadata" in node:
            _torch_compat.set_module_metadata(mapping, decode(node["metadata"], get_tensor))
        return mapping
    raise ValueError(f"Unknown kind of value: {_checks.show(node)}")
