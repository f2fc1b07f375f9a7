"""A retrieval model: a user is a bag of movies, and is scored against a second table of all movies."""

import functools

import numpy as np
import torch
from torch import Tensor, nn
from training.rows import ABSENT, Rows
from training.trainer import Model

import torch_tpu_embed as te

DIM = 64
SHOWN = 0.3  # the share of a user's movies that training shows
WEIGHT_DECAY = 0.03  # the share of a row that each step takes away


class RetrievalModel(Model):
    """It learns to guess all of a user's movies from some of them, by a softmax over all movies."""

    def __init__(self, movies: int, learning_rate: float, device: torch.device) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.taste = nn.Parameter(torch.zeros(DIM).to(device))  # what all users share, which favours popular movies
        initializer = functools.partial(nn.init.normal_, std=0.01)
        rated = te.TableConfig(movies, DIM, initializer, combiner="sqrtn", name="rated")
        candidates = te.TableConfig(movies, DIM, initializer, combiner="mean", name="candidates")
        tables = {"history": rated, "targets": candidates, "anchor": candidates}
        rule = te.Adam(learning_rate, bias_correction=True, weight_decay_factor=WEIGHT_DECAY)
        features = {name: te.FeatureConfig(table) for name, table in tables.items()}
        self.embedding = te.TPUEmbedding(features, rule, device=device)

    def dense_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([self.taste], self.learning_rate)

    def features(self, rows: Rows) -> dict[str, te.Ragged]:
        anchors = np.zeros((len(rows["history"]), 1), np.int64)
        return {"history": _bags(rows["history"]), "targets": _bags(rows["targets"]), "anchor": _bags(anchors)}

    def losses(self, ids: te.Batch, values: dict[str, Tensor]) -> Tensor:
        """Each user's mean cross-entropy over all of their targets, for the price of one softmax.

        Two movies' cross-entropies differ by the difference of their scores. So the mean is that of movie 0, the
        anchor, plus the anchor's score, less the mean score of the targets.
        """
        vectors = self.embedding(ids)
        users = vectors["history"] + self.taste
        anchors = torch.zeros(len(users), dtype=torch.int64)
        losses = self.embedding.tables["candidates"].cross_entropy(users, anchors, reduction="none")
        return losses + (users * (vectors["anchor"] - vectors["targets"])).sum(dim=1)

    @torch.no_grad()
    def recommend(self, histories: np.ndarray, k: int) -> Tensor:
        """The `[users, k]` best movies that are not in the users' histories."""
        seen = _bags(histories)
        bags = self.embedding({"history": seen, "targets": None, "anchor": None})["history"]
        users = bags * SHOWN**0.5 + self.taste  # Under sqrtn, a whole history is longer than those of training.
        return self.embedding.tables["candidates"].top_k(users, k, exclude=seen)[1]


def _bags(lines: np.ndarray) -> te.Ragged:
    present = lines != ABSENT
    return te.Ragged.from_lengths(lines[present], present.sum(axis=1))
