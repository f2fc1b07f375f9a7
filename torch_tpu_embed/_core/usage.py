"""What a lookup asked of one table. It is worked out on request, so that lookups pay nothing for it."""

import numpy as np

from torch_tpu_embed._inputs.entries import StackBatch
from torch_tpu_embed._plan import RowMap

# A table's last lookup: its stack's batch, or the number of ids if they were on the device, or None.
LatestLookup = StackBatch | int | None


def lookup_figures(row_map: RowMap, member: int, lookup: LatestLookup) -> dict[str, int | float]:
    if lookup is None:
        return {"ids": 0, "distinct_rows": 0}
    if isinstance(lookup, int):
        return {"ids": lookup}
    bounds = np.add.outer(np.arange(row_map.shards) * row_map.rows, row_map.member_rows(member)).astype(np.int32)
    count, requests = 0, []
    for entries in lookup.parts:  # Each part requests its distinct rows for itself.
        for start, stop in entries.distinct.searchsorted(bounds):
            count += int(entries.order_splits[stop] - entries.order_splits[start])
            requests.append(entries.distinct[start:stop])
    requested = np.concatenate(requests)
    figures: dict[str, int | float] = {"ids": count, "distinct_rows": len(np.unique(requested))}
    if row_map.shards > 1 and count:
        figures["busiest_shard"] = int(np.bincount(requested // row_map.rows).max()) / len(requested)
    return figures
