"""The training and prediction loops."""

import math
import time
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import torch_tpu_embed as te
from training.checkpoints import Checkpoints, Position, positions
from training.errors import UserError
from training.rows import Rows, count, map_ahead
from training.runtime import Runtime

DIVERGED = "Training has diverged. Start again with a lower --learning_rate."


class Model(nn.Module):
    """What `Trainer` trains. `values` are the float columns of a batch, on the device."""

    embedding: te.TPUEmbedding

    def features(self, rows: Rows) -> dict[str, np.ndarray] | dict[str, te.Ragged]:
        """The ids that `rows` look up. It runs on a data thread."""
        raise NotImplementedError

    def forward(self, ids: te.Batch, values: dict[str, Tensor]) -> Tensor:
        """One prediction for each sample."""
        raise NotImplementedError

    def losses(self, ids: te.Batch, values: dict[str, Tensor]) -> Tensor:
        """One loss for each sample."""
        raise NotImplementedError


class _Loss(nn.Module):
    """This rank's part of a batch's mean loss. It is a module, since DDP sees only what `forward` computes."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: te.Batch, values: dict[str, Tensor]) -> Tensor:
        return (self.model.losses(ids, values) * values["weight"]).sum()  # padding has no weight


class Trainer:
    """Runs a model on batches of at most `batch_size` samples. Short ones are padded, so they compile nothing."""

    def __init__(self, model: Model, dense: torch.optim.Optimizer, runtime: Runtime, batch_size: int) -> None:
        self.model, self.dense, self.runtime, self.batch_size = model, dense, runtime, batch_size
        self.optimizer = te.EmbeddingOptimizer(model, dense=dense)
        self._loss: nn.Module = _Loss(model)
        if runtime.group is not None:
            self._loss = DistributedDataParallel(self._loss, process_group=runtime.group)

    def fit(self, batches: Iterable[Rows], log_every: int, checkpoints: Checkpoints | None = None) -> None:
        """Takes one step for each batch, except those that `checkpoints` has already seen."""
        stream = positions(batches)
        if checkpoints:
            checkpoints.resume(self.model, self.dense, stream)
        self.runtime.end_step()
        self.model.train()
        progress, unsaved = _Progress(self.runtime), None
        for position, rows, ids in map_ahead(lambda item: (*item, self._prepare(item[1])), stream):
            progress.add(position.step, self._step(rows, ids), count(rows))
            unsaved = position
            if position.step % log_every == 0:
                progress.report()
            if checkpoints and position.step % checkpoints.every == 0:
                self._save(checkpoints, position, progress)
                unsaved = None
        progress.report()
        if checkpoints and unsaved:
            self._save(checkpoints, unsaved, progress)

    def predict(self, batches: Iterable[Rows]) -> Iterator[tuple[Rows, np.ndarray]]:
        """Each batch with its predictions."""
        self.model.eval()
        for rows, ids in map_ahead(lambda rows: (rows, self._prepare(rows)), batches):
            with torch.no_grad():
                output = self.model(ids, self._upload(rows))
            predictions = self.runtime.download(output)[: count(rows)]
            if not np.isfinite(predictions).all():
                raise UserError(f"A prediction is not finite. {DIVERGED}")
            yield rows, predictions

    def _step(self, rows: Rows, ids: te.Batch) -> Tensor:
        loss = self._loss(ids, self._upload({**rows, "weight": np.full(count(rows), 1 / count(rows), np.float32)}))
        # DDP and the tables average the ranks' gradients, but the parts of the loss add up.
        (loss if self.runtime.group is None else loss * self.runtime.ranks.size).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.runtime.end_step()
        return loss.detach()

    def _prepare(self, rows: Rows) -> te.Batch:
        return self.model.embedding.prepare(self.model.features(self.runtime.share(rows, self.batch_size)))

    def _upload(self, rows: Rows) -> dict[str, Tensor]:
        floats = {name: column for name, column in rows.items() if column.dtype.kind == "f"}
        return {
            name: self.runtime.upload(column) for name, column in self.runtime.share(floats, self.batch_size).items()
        }

    def _save(self, checkpoints: Checkpoints, position: Position, progress: "_Progress") -> None:
        progress.report()  # which raises before a diverged model can replace a good one
        checkpoints.save(self.model, self.dense, position)


class _Progress:
    """Losses wait on the device until they are reported, so that the host can trace ahead of it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._losses: list[Tensor] = []
        self._step, self._samples, self._since = 0, 0, time.perf_counter()

    def add(self, step: int, loss: Tensor, samples: int) -> None:
        self._losses.append(loss)
        self._step, self._samples = step, self._samples + samples

    def report(self) -> None:
        if not self._losses:
            return
        loss = self._runtime.total(sum(loss.cpu().item() for loss in self._losses)) / len(self._losses)
        if not math.isfinite(loss):
            raise UserError(f"The loss is {loss} by step {self._step}. {DIVERGED}")
        now = time.perf_counter()
        print(f"step {self._step:>6}  loss {loss:.4f}  {self._samples / (now - self._since):>9,.0f} samples/s")
        self._losses, self._samples, self._since = [], 0, now
