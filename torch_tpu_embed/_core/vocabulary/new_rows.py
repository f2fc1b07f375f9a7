"""Gives the rows of newly admitted keys their first weights and slots."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._core.vocabulary.key_map import Admitted, KeyMap
from torch_tpu_embed._plan import NO_ROW
from torch_tpu_embed._rules import WEIGHT

# By member, ascending: the vocabulary, and what each own shard has admitted.
NewKeys = Mapping[int, tuple[KeyMap, Sequence[Admitted]]]


def write_new_rows(stack: Stack, new: NewKeys, length: int | None = None) -> None:
    """It runs no graph. Where shapes are static it traces a write of `length` rows, however few are new."""
    with (
        stack.runtime.tracing(),
        stack.changes.writing(new.keys(), list),
    ):  # The vocabulary tells watchers of these keys.
        if stack.device.type == "cpu" and stack.plan.dtype == torch.float32:
            _write_in_place(stack, new)
        else:
            _write_through_store(stack, new, length)


def _write_in_place(stack: Stack, new: NewKeys) -> None:
    from torch_tpu_embed._keys import draw

    for member, (key_map, ((keys, rows),)) in new.items():
        slots = [
            (_view(stack, member, name), field.initial) for name, field in stack.plan.fields.items() if name != WEIGHT
        ]
        draw.draw_rows(key_map.distribution, key_map.seed, keys, _view(stack, member, WEIGHT), rows, slots)


def _view(stack: Stack, member: int, field: str) -> np.ndarray:
    view = stack.store.view(member, field)
    assert view is not None
    return view.numpy()


def _write_through_store(stack: Stack, new: NewKeys, length: int | None) -> None:
    from torch_tpu_embed._keys import draw

    parts, plan = stack.exchange.parts, stack.plan
    if length is None:
        length = max(sum(len(admitted[part].keys) for _, admitted in new.values()) for part in range(parts))
    if not length:
        return
    rows, weights = np.full((parts, length), NO_ROW, np.int32), np.zeros((parts, length, plan.dim), np.float32)
    for part in range(parts):
        start = 0
        for member, (key_map, admitted) in new.items():
            keys, local_rows = admitted[part]
            order, places = np.argsort(local_rows, kind="stable"), np.arange(start, start + len(keys))
            rows[part, places] = local_rows[order] + plan.row_map.splits[member]
            draw.draw_rows(key_map.distribution, key_map.seed, keys[order], weights[part], places)
            start += len(keys)
    device_rows, device_weights = stack.exchange.upload([rows, weights])
    slots = {
        name: torch.full((length, field.width), field.initial, dtype=field.dtype, device=stack.device)
        for name, field in plan.fields.items()
        if name != WEIGHT
    }
    stack.store.write(device_rows, {WEIGHT: device_weights, **slots})
