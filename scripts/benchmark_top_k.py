"""Times `top_k` on the CPU beside faiss's exact index, and measures its memory beyond the table. Linux only.

python scripts/benchmark_top_k.py
"""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from absl import app, flags
from bench.memory import peak_growth

import torch_tpu_embed as te

_ROWS = flags.DEFINE_integer("rows", 1_000_000, "Rows of the table.", lower_bound=1)
_DIM = flags.DEFINE_integer("dim", 64, "Width of a row.", lower_bound=1)
_QUERIES = flags.DEFINE_integer("queries", 1024, "Queries in one call.", lower_bound=1)
_K = flags.DEFINE_integer("k", 100, "Results for each query.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 7, "Timed calls of each contender.", lower_bound=1)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. See --help.")
    if _K.value > _ROWS.value:
        raise app.UsageError(f"--k={_K.value} is more than --rows={_ROWS.value}.")
    torch.manual_seed(0)
    table, k = te.Embedding(_ROWS.value, _DIM.value, optimizer=te.SGD()), _K.value
    queries = torch.randn(_QUERIES.value, _DIM.value)
    first, later = (peak_growth(lambda: table.top_k(queries, k)) / 1e6 for _ in range(2))
    print(f"Memory beyond the table: {first:.0f} MB in the first call, which loads libraries, and {later:.0f} MB later")

    import faiss  # It comes after the measure of memory, which its own libraries would blur.

    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatIP(_DIM.value)
    index.add(table.weight.detach().numpy())
    (scores, ids), (their_scores, their_ids) = table.top_k(queries, k), index.search(queries.numpy(), k)
    torch.testing.assert_close(scores, torch.from_numpy(their_scores), rtol=1e-5, atol=1e-4)
    print(f"The scores equal faiss's, and so do {(ids.numpy() == their_ids).mean():.3%} of the ids, place by place")

    contenders = [lambda: table.top_k(queries, k), lambda: index.search(queries.numpy(), k)]
    rounds = [[seconds(one) for one in contenders] for _ in range(_ROUNDS.value)]
    ours, theirs = map(statistics.median, zip(*rounds))
    print(f"On {torch.get_num_threads()} threads: top_k {ours:.3f} s, IndexFlatIP {theirs:.3f} s")
    print(f"top_k takes {ours / theirs:.2f} of faiss {faiss.__version__}'s time")


if __name__ == "__main__":
    app.run(main)
