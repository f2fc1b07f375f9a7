"""`scripts/train_retrieval.py`, the parts that its figure depends on, and `scripts/benchmark_top_k.py`."""

import importlib.util

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from movielens import histories
from movielens.towers import RetrievalModel

from tests.scripts.support import run, score


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.xla)])
@pytest.mark.exhaustive
def test_it_beats_als_with_no_flags(device):
    lines = run("train_retrieval.py", f"--device={device}")
    print(*lines, sep="\n")
    assert score(lines, "test recall@20") >= 0.27
    assert round(score(lines[:-1], "popularity's recall@20"), 3) == 0.122


def test_a_short_run_shows_progress_and_titles():
    lines = run("train_retrieval.py", "--device=cpu", "--validate", "--epochs=2")
    assert "samples/s" in lines[1] and "such as Sleepers; " in lines[2] and lines[3].startswith("  and may like ")
    assert 0.01 < score(lines, "validation recall@20") < score(lines[:-1], "popularity's recall@20")


def test_recall_is_a_mean_over_the_users_who_have_held_out_movies():
    users, movies = [7] * 11 + [8] * 3 + [9] * 7, [*range(11), 2, 3, 10, 2, 4, 5, 6, 7, 8, 11]
    data = histories.from_frame(pd.DataFrame({"userId": users, "movieId": movies, "title": map(str, movies)}))
    assert data.held_out.tolist() == [[0, 10], [-1, -1], [11, -1]]
    assert [sorted(set(line) - {-1}) for line in data.train] == [[*range(1, 10)], [2, 3, 10], [2, 4, 5, 6, 7, 8]]
    assert histories.most_popular(data, 2).tolist() == [[10, 0], [4, 5], [3, 1]]
    assert histories.recall(np.array([[10, 11], [0, 1], [11, 0]]), data.held_out) == 0.75


def test_the_loss_is_the_mean_cross_entropy_of_each_users_targets():
    model, targets = RetrievalModel(9, 0.01, torch.device("cpu")), [[3, 5, 8], [0]]
    candidates = model.embedding.tables["candidates"]
    candidates.write_rows(range(9), 100 * torch.randn(9, candidates.weight.shape[1]))
    ids = model.features(
        {"history": np.array([[3, -1, 8], [0, -1, -1]]), "targets": np.array([[3, 5, 8], [0, -1, -1]])}
    )
    scores = model.embedding(ids)["history"] @ candidates.read_rows(range(9)).T
    wanted = [F.cross_entropy(own.expand(len(bag), -1), torch.tensor(bag)) for own, bag in zip(scores, targets)]
    torch.testing.assert_close(model.losses(ids, {}), torch.stack(wanted), rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.skipif(not importlib.util.find_spec("faiss"), reason="needs faiss, from the `benchmark` extra")
def test_the_benchmark_finds_what_faiss_finds():
    lines = run("benchmark_top_k.py", "--rows=5000", "--queries=8", "--k=5", "--rounds=1")
    assert "100.000% of the ids" in lines[1] and lines[-1].startswith("top_k takes ")
