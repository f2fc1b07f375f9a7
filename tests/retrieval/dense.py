"""Tables with known values on any placement, and what dense torch computes from those values."""

import torch
import torch.nn.functional as F

import torch_tpu_embed as te

NAN, INF = torch.nan, torch.inf
ADAGRAD = te.Adagrad(0.5)


def whole_numbers(rows, dim, seed=0, low=-2, high=3):
    """Their products are exact, in bfloat16 too, and often tie."""
    return torch.randint(low, high, (rows, dim), generator=torch.Generator().manual_seed(seed)).float()


def stacked(values, rule=ADAGRAD, **placement):
    """A module whose table "items" lies between two others of its stack, which hold NaN."""
    dim, dtype = values.shape[1], values.dtype
    tables = {"before": torch.full((3, dim), NAN), "items": values, "later": torch.full((5, dim), NAN)}
    features = {
        name: te.FeatureConfig(te.TableConfig(len(one), dim, one.float(), name=name, dtype=dtype))
        for name, one in tables.items()
    }
    return te.TPUEmbedding(features, rule, **placement)


def look_up(embedding, ids):
    return embedding({"before": None, "items": ids, "later": None})["items"]


def top_k(values, queries, k, exclude=(), hidden=()):
    precision = torch.promote_types(values.dtype, torch.float32)
    scores = (queries.to(precision) @ values.to(precision).T).nan_to_num(-INF, INF, -INF)
    scores[:, list(hidden)] = -INF
    for query, ids in enumerate(exclude):
        scores[query, list(ids)] = -INF
    scores, ids = F.pad(scores, (0, k), value=-INF).sort(dim=1, descending=True, stable=True)
    return scores[:, :k], ids[:, :k].masked_fill(scores[:, :k] == -INF, -1)


def some_exclusions(count, rows, seed=0):
    """The first query excludes all but two rows, the second none, and the others a few, with repeats."""
    generator = torch.Generator().manual_seed(seed)
    bags = [list(range(2, rows)), [], *(torch.randint(rows, (9,), generator=generator).tolist() for _ in range(count))]
    return bags[:count]


def equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_device=False)


def close(found, wanted, tolerance=1e-5):
    torch.testing.assert_close(found, wanted, rtol=10 * tolerance, atol=tolerance, check_device=False, equal_nan=True)


def adagrad_step(values, gradient):
    """One step of `ADAGRAD` from its start."""
    return (values.float() - 0.5 * gradient / (0.1 + gradient.square()).sqrt()).to(values.dtype)


KEYS = torch.cat([torch.tensor([-1, 0, 2**63 - 1, -(2**63)]), torch.arange(1, 147) * 3**33])


def vocabulary_with_free_rows(rank=0, rule=ADAGRAD, **placement):
    """A table of 301 rows, the keys that it may return, and their values, none of which is above a free row's."""
    values = -1 - torch.randperm(2 * len(KEYS), generator=torch.Generator().manual_seed(0)).float().view(-1, 2)
    values[:, 1] /= 1024  # No two scores tie.
    table = te.Embedding(301, 2, padding_idx=int(KEYS[5]), keys=te.Vocabulary(), optimizer=rule, **placement)
    own, is_kept = slice(0 if rank else None), torch.arange(len(KEYS)) % 7 != 6
    table.write_rows(KEYS[own], values[own])
    table.reset_rows(KEYS[~is_kept][own])
    is_kept[5] = False
    return table, KEYS[is_kept], values[is_kept]


def check_vocabulary(table, keys, values, count, k):
    """Each query also excludes a key that was forgotten, and one that the table never had."""
    queries = torch.stack([torch.ones(count), torch.arange(count) % 3 - 1.0], 1)
    exclude = some_exclusions(count, len(keys))
    bags = te.Ragged.from_lists([[*keys[bag].tolist(), int(KEYS[6]), 12345] for bag in exclude])
    found = table.top_k(queries.to(next(table.parameters()).device), k, exclude=bags)
    scores, places = top_k(values, queries, k, exclude)
    assert found[1].is_cpu
    equal(found, (scores, keys[places].masked_fill(places < 0, -1)))
