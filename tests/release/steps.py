"""The training steps whose programs are pinned.

Each has one lookup of each table, and every buffer of a table has 16 MB or more on each chip.
"""

import math
from functools import partial

import torch
from torch import nn

import torch_tpu_embed as te

SAMPLES, CHIPS = 64, 4
BUFFER_BYTES = 17 * 10**6
OPTIONS = {
    "clipvalue": (-0.5, 2.0),
    "weight_decay_factor": 0.01,
    "multiply_weight_decay_factor_by_learning_rate": True,
    "clip_weight_min": -3.0,
    "clip_weight_max": 4.0,
}


def rows_for(dim, rule=None, dtype=torch.float32, chips=1):
    """Enough rows that the narrowest field of a table fills a large buffer by itself."""
    # A row-wise slot shares the weights' buffer where a row leaves a lane free for it, as at a width of 63.
    row_bytes = 4 if isinstance(rule, te.RowwiseAdagrad) and dim != 63 else dim * dtype.itemsize
    return chips * math.ceil(BUFFER_BYTES / row_bytes)


def table(dim, rule, *, chips=1, extra_rows=0, dtype=torch.float32, combiner="sum", **options):
    rows = rows_for(dim, rule, dtype, chips) + extra_rows
    return te.TableConfig(rows, dim, nn.init.zeros_, rule, combiner, dtype=dtype, **options)


# Each kind of input gives a feature's ids and weights.


def one_id(rows):
    return torch.randint(rows, (SAMPLES,)), None


def matrix(rows):
    return torch.randint(rows, (SAMPLES, 4)), None


def ragged(rows):
    lengths = torch.arange(SAMPLES) % 7
    return te.Ragged.from_lengths(torch.randint(rows, (int(lengths.sum()),)), lengths), None


def weighted(rows):
    ids, _ = ragged(rows)
    return ids, te.Ragged(torch.rand(len(ids.values)) + 0.5, ids.row_splits)


def _module_and_input(tables, kind, **placement):
    embedding = te.TPUEmbedding([te.FeatureConfig(one) for one in tables], **placement)
    features, weights = zip(*(kind(one.vocabulary_size) for one in tables))
    return embedding, list(features), list(weights)


# Steps that run on XLA's CPU device. Each function returns one that makes a step.


def _mesh():
    import numpy as np
    import torch_xla.distributed.spmd as xs

    return xs.Mesh(np.arange(CHIPS), (CHIPS,), ("data",))


def _squares(*tables, kind=matrix, sharded=False):
    embedding, features, weights = _module_and_input(tables, kind, device="xla", mesh=_mesh() if sharded else None)
    optimizer = te.EmbeddingOptimizer(embedding)

    def step():
        torch.cat(embedding(features, weights), 1).square().sum().backward()
        optimizer.step()

    return step


def _drop_ins(*makers):
    """Each maker is a drop-in's class with its options. The ids are on the device, and a dense head follows."""
    dim = 64
    rows = rows_for(dim)
    tables = nn.ModuleList(make(rows, dim, device="xla") for make in makers)
    head = nn.Sequential(nn.Linear(len(tables) * dim, 8), nn.ReLU(), nn.Linear(8, 1)).to("xla")
    optimizer = te.EmbeddingOptimizer(nn.ModuleList([tables, head]), dense=torch.optim.SGD(head.parameters(), 0.05))
    columns = [torch.randint(rows, (SAMPLES, 3) if isinstance(one, nn.EmbeddingBag) else (SAMPLES,)) for one in tables]

    def step():
        optimizer.zero_grad()
        ids = [column.to("xla") for column in columns]
        head(torch.cat([one(column) for one, column in zip(tables, ids)], 1)).square().mean().backward()
        optimizer.step()

    return step


_SGD, _ADAGRAD, _ADAM = te.SGD(0.1), te.Adagrad(0.1), te.Adam(0.1)
_on_chips = partial(table, chips=CHIPS)

ONE_CHIP = {
    "sgd": partial(_squares, table(64, _SGD)),
    "adagrad": partial(_squares, table(64, _ADAGRAD)),
    "rowwise_adagrad": partial(_squares, table(63, te.RowwiseAdagrad(0.1))),
    "adagrad_momentum": partial(_squares, table(64, te.AdagradMomentum(0.1, momentum=0.9, use_nesterov=True))),
    "adam": partial(_squares, table(64, _ADAM)),
    "ftrl": partial(
        _squares, table(64, te.FTRL(0.1, l1_regularization_strength=0.01, l2_regularization_strength=0.02))
    ),
    "clipping_and_decay": partial(_squares, table(64, te.Adagrad(0.1, epsilon=1e-8, **OPTIONS))),
    **{f"width_{dim}": partial(_squares, table(dim, _ADAGRAD)) for dim in (10, 16, 96, 128, 192, 256)},
    "three_tables_in_a_stack": partial(_squares, *(table(32, _ADAGRAD, extra_rows=n) for n in (0, 5, 1000))),
    "equal_stacks": partial(_squares, table(64, _ADAGRAD), table(64, te.Adagrad(0.1, epsilon=1e-8))),
    "one_id_per_sample": partial(_squares, table(64, _ADAGRAD), kind=one_id),
    "ragged_mean": partial(_squares, table(32, _SGD, combiner="mean"), kind=ragged),
    "ragged_weighted_mean": partial(_squares, table(32, _ADAGRAD, combiner="mean"), kind=weighted),
    "bfloat16_sgd": partial(_squares, table(64, _SGD, dtype=torch.bfloat16)),
    "bfloat16_adagrad": partial(_squares, table(64, _ADAGRAD, dtype=torch.bfloat16)),
    "embedding": partial(_drop_ins, partial(te.Embedding, optimizer=_ADAGRAD)),
    "embedding_bag": partial(_drop_ins, partial(te.EmbeddingBag, optimizer=_ADAGRAD)),
    "three_drop_ins": partial(
        _drop_ins,
        partial(te.Embedding, padding_idx=0, optimizer=_SGD),
        partial(te.EmbeddingBag, mode="sum", optimizer=_SGD),
        partial(te.EmbeddingBag, padding_idx=0, optimizer=_ADAGRAD),
    ),
}
# These have millions of rows, which are slow to initialise. The quick tests pin them through `preflight`.
MANY_ROWS = {
    "rowwise_slot_apart": partial(_squares, table(8, te.RowwiseAdagrad(0.1))),
    "width_1": partial(_squares, table(1, _ADAGRAD)),
}
MESH = {
    "mesh_adagrad": partial(_squares, _on_chips(64, _ADAGRAD), sharded=True),
    "mesh_wide_and_packed": partial(
        _squares, _on_chips(128, _ADAGRAD), _on_chips(50, _SGD, combiner="mean"), kind=weighted, sharded=True
    ),
}


# Steps that `preflight` traces. Each function calls it once.


def _preflight(topology, *tables, kind=matrix, sharded=False, backend="auto"):
    embedding, features, weights = _module_and_input(tables, kind, device="meta", backend=backend)
    given = embedding.prepare(features, weights) if kind is weighted else features
    te.preflight(embedding, given, topology, sharded=sharded)


def _preflight_drop_in(make, **options):
    rows = rows_for(128)
    te.preflight(make(rows, 128, device="meta", **options), matrix(rows)[0], "v5p")


def _sparsecore(sharded):
    suffix, chips = ("_sharded", CHIPS) if sharded else ("", 1)
    return {
        f"sparsecore_{type(rule).__name__.lower()}_{topology}{suffix}": partial(
            _preflight, topology, table(dim, rule, chips=chips), sharded=sharded, backend="sparsecore"
        )
        for topology, dim in (("v5p", 64), ("v6e", 50))
        for rule in (_SGD, _ADAGRAD)
    }


PREFLIGHT = {
    **_sparsecore(sharded=False),
    "sparsecore_clipping_and_decay": partial(
        _preflight, "v6e", table(16, te.Adagrad(0.1, epsilon=1e-8, **OPTIONS)), kind=weighted, backend="sparsecore"
    ),
    "preflight_adagrad": partial(_preflight, "v5p", table(128, _ADAGRAD)),
    "preflight_weighted": partial(_preflight, "v6e:2x4", table(10, _ADAM, combiner="mean"), kind=weighted),
    "preflight_rowwise_slot_apart": partial(_preflight, "v5p", table(128, te.RowwiseAdagrad(0.1))),
    "preflight_width_1": partial(_preflight, "v5e", table(1, _ADAGRAD)),
    "preflight_bfloat16": partial(_preflight, "v4", table(256, _SGD, dtype=torch.bfloat16)),
    "preflight_embedding": partial(_preflight_drop_in, te.Embedding, optimizer=_SGD),
    "preflight_embedding_bag": partial(_preflight_drop_in, te.EmbeddingBag, padding_idx=0, optimizer=_ADAGRAD),
}
SHARDED_PREFLIGHT = {
    **_sparsecore(sharded=True),
    "preflight_sharded": partial(_preflight, "v5p", _on_chips(128, _ADAGRAD), sharded=True),
}

# Tests check the donors and sizes of these, but their programs may change.
UNPINNED_PREFLIGHT = {
    "preflight_frozen": partial(_preflight, "v5p", table(128, _SGD), table(256, _SGD, trainable=False)),
    "preflight_no_rule": partial(_preflight, "v5p", table(128, _SGD), table(48, None)),
    "preflight_embedding_with_no_rule": partial(_preflight_drop_in, te.Embedding),
}
