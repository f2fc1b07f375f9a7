"""Matrix factorization in which each side is a sum of features, after SVD++ (Koren, 2008)."""

import functools

import torch
from torch import Tensor, nn
from training.rows import ABSENT, Rows
from training.trainer import Model

import torch_tpu_embed as te

DIM = 32
VIEWER, MOVIE = ("user", "visit", "history"), ("movie", "genres", "year")
BIAS_PENALTY, FACTOR_PENALTY = 0.03, 0.1


class RatingModel(Model):
    """A rating is the mean, plus a bias for each feature, plus the product of the viewer's and the movie's factors.

    A row's first element is its bias, and the others are its factors.
    """

    def __init__(self, vocabularies: dict[str, int], mean: float, learning_rate: float, device: torch.device) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.mean = nn.Parameter(torch.tensor([mean]).to(device))
        initializer = functools.partial(nn.init.normal_, std=0.03)
        features = {
            name: te.FeatureConfig(te.TableConfig(size, DIM, initializer, combiner="sqrtn", name=name))
            for name, size in vocabularies.items()
        }
        # The loss is a mean over the batch, so gradients are small beside the default accumulator of 0.1.
        rule = te.Adagrad(learning_rate, initial_accumulator_value=1e-5)
        self.embedding = te.TPUEmbedding(features, rule, device=device)

    def dense_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad([self.mean], self.learning_rate)

    def features(self, rows: Rows) -> dict[str, te.Ragged]:
        present = {name: rows[name] != ABSENT for name in (*VIEWER, *MOVIE)}
        return {name: te.Ragged.from_lengths(rows[name][mask], mask.sum(axis=1)) for name, mask in present.items()}

    def forward(self, ids: te.Batch, values: dict[str, Tensor]) -> Tensor:
        return self._rating(self._vectors(ids)).clamp(0.5, 5.0)

    def losses(self, ids: te.Batch, values: dict[str, Tensor]) -> Tensor:
        """The squared error, with a penalty on the vectors that the sample looked up."""
        vectors = self._vectors(ids)
        squares = vectors.square().sum(dim=0)
        penalty = BIAS_PENALTY * squares[:, 0] + FACTOR_PENALTY * squares[:, 1:].sum(dim=1)
        return (self._rating(vectors) - values["rating"]).square() + penalty

    def _vectors(self, ids: te.Batch) -> Tensor:
        """[feature, sample, DIM]"""
        activations = self.embedding(ids)
        return torch.stack([activations[name] for name in (*VIEWER, *MOVIE)])

    def _rating(self, vectors: Tensor) -> Tensor:
        viewer, movie = vectors[: len(VIEWER)].sum(dim=0), vectors[len(VIEWER) :].sum(dim=0)
        return self.mean + viewer[:, 0] + movie[:, 0] + (viewer[:, 1:] * movie[:, 1:]).sum(dim=1)
