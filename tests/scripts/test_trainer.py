"""The loop: its numbers, its compiles and its checkpoints."""

import copy
import dataclasses
import math
from itertools import islice

import numpy as np
import pytest
import torch
from dlrm.auc import auc
from dlrm.model import EPSILON, TABLES, resumed_sizes
from dlrm.sizes import SMALL
from movielens import ratings
from movielens.model import RatingModel
from torch import nn
from training import runtime
from training.checkpoints import Checkpoints, saved_shapes
from training.errors import UserError
from training.trainer import Trainer

import torch_tpu_embed as te
from tests.scripts.support import TINY, batches, dlrm_trainer, logits
from tests.support.devices import Counters, run_child


class StockEmbedding(nn.ModuleDict):
    def forward(self, ids):
        return {name: bag(torch.from_numpy(ids[name])) for name, bag in self.items()}


def stock_twin(model):
    """The same model and initial values, from `torch.nn` layers alone."""
    twin, state = copy.deepcopy(model).cpu(), model.embedding.state_dict()
    weights = {name: state[f"tables.{name}.weight"].cpu().clone() for name in TABLES}
    twin.embedding = StockEmbedding(
        {name: nn.EmbeddingBag.from_pretrained(w, freeze=False, mode="sum", sparse=True) for name, w in weights.items()}
    )
    return twin


def call(twin, rows):
    return twin(twin.features(rows), {"counts": torch.from_numpy(rows["counts"])})


def fit_stock(twin, training):
    optimizer = torch.optim.Adagrad(twin.parameters(), twin.sizes.learning_rate, eps=EPSILON)
    for rows in training:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(call(twin, rows), torch.from_numpy(rows["label"])).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("device", "samples"),
    [
        ("cpu", 60_000),
        pytest.param("cpu", 400_000, marks=pytest.mark.exhaustive),
        pytest.param("xla", 60_000, marks=[pytest.mark.xla, pytest.mark.exhaustive]),
        pytest.param("xla", 400_000, marks=[pytest.mark.xla, pytest.mark.exhaustive]),
    ],
)
def test_auc_is_above_070_and_that_of_torch_nn(device, samples):
    trainer, size = dlrm_trainer(SMALL, device), SMALL.batch_size
    twin = stock_twin(dlrm_trainer(SMALL).model)
    trainer.fit(batches(samples, size), log_every=1000)
    fit_stock(twin, batches(samples, size))
    test = list(batches(samples, size, held_out=True))
    ours = auc((rows["label"], logits) for rows, logits in trainer.predict(test))
    stock = auc((rows["label"], call(twin, rows).detach().numpy()) for rows in test)
    print(f"AUC {ours:.4f} on {device}, and {stock:.4f} with torch.nn")
    assert ours > 0.70 and abs(ours - stock) < 0.002


def test_padding_a_short_batch_changes_nothing():
    trainer = dlrm_trainer()
    twin = stock_twin(trainer.model)
    trainer.fit(batches(80), log_every=1)
    fit_stock(twin, batches(80))
    expected = torch.cat([call(twin, rows) for rows in batches(500, held_out=True)])
    np.testing.assert_allclose(logits(trainer), expected.detach(), atol=1e-4)


def assert_steady(trainer, training):
    """After ten steps nothing compiles, even for the short last batch, and each step is one execution."""
    everything = Counters()
    trainer.fit(training[:10], log_every=3)
    assert not everything.fallbacks
    later = Counters()
    trainer.fit(training[10:], log_every=3)
    assert (later.compiles, later.executions, later.fallbacks) == (0, len(training) - 10, [])
    predictions = trainer.predict(training[-4:])
    next(predictions)
    assert not later.fallbacks
    testing = Counters()
    assert len(list(predictions)) == 3 and (testing.compiles, testing.fallbacks) == (0, [])


@pytest.mark.xla
def test_dlrm_reaches_a_steady_state():
    assert_steady(dlrm_trainer(device="xla"), list(batches(900)))


@pytest.mark.xla
def test_the_rating_model_reaches_a_steady_state():
    where, data = runtime.start("xla", shard=False), ratings.load(validate=True)
    model = RatingModel(data.vocabularies, 3.5, 0.05, where.device)
    assert_steady(Trainer(model, model.dense_optimizer(), where, 1024), list(ratings.shuffled(data.train, 1024, 1, 0)))


def train_sharded(folder):
    sharded, alone = dlrm_trainer(device="xla", shard=True), dlrm_trainer()
    assert sharded.runtime.mesh.size() == 4
    alone.fit(batches(80), log_every=1)
    sharded.fit(islice(batches(80), 2), 1, Checkpoints(folder, 100, {}))
    resumed = dlrm_trainer(device="xla", shard=True)
    resumed.fit(batches(80), 1, Checkpoints(folder, 100, {}))
    np.testing.assert_allclose(logits(resumed), logits(alone), atol=1e-4)
    assert_steady(sharded, list(batches(900)))


@pytest.mark.xla
def test_on_four_devices_it_resumes_matches_one_and_is_steady(tmp_path):
    assert "Resuming after step 2" in run_child(train_sharded, str(tmp_path), devices=4)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, device, capsys):
    unbroken, checkpoints = dlrm_trainer(device=device), Checkpoints(str(tmp_path / "run"), 2, {})
    unbroken.fit(batches(200), log_every=1)

    def until_a_bad_row():
        yield from islice(batches(200), 3)
        raise UserError("a bad row")

    with pytest.raises(UserError, match="a bad row"):
        dlrm_trainer(device=device).fit(until_a_bad_row(), 1, checkpoints)
    for step in (2, 6):  # the second finds nothing left to do
        resumed = dlrm_trainer(device=device)
        resumed.fit(batches(200), 1, checkpoints)
        assert f"Resuming after step {step}," in capsys.readouterr().out
        np.testing.assert_array_equal(logits(resumed), logits(unbroken))


@pytest.mark.parametrize("form", ["{}/a[1]::b", "file://{}/run/"])
def test_a_run_keeps_the_table_sizes_that_it_began_with(form, tmp_path, capsys):
    folder, older = form.format(tmp_path), dataclasses.replace(TINY, rows=(300, 77, *TINY.rows[2:]))
    assert resumed_sizes(TINY, saved_shapes(folder)) == TINY
    dlrm_trainer(older).fit(islice(batches(200), 2), 9, Checkpoints(folder, 9, {}))
    assert resumed_sizes(TINY, saved_shapes(folder)) == older
    dlrm_trainer(older).fit(batches(200), 9, Checkpoints(folder, 9, {}))
    assert "Resuming after step 2," in capsys.readouterr().out
    for other in (TINY.capped(200), dataclasses.replace(TINY, bottom=(8, 2))):  # which the load then refuses
        assert resumed_sizes(other, saved_shapes(folder)) == other


def one_label_flipped():
    training = list(batches(200))
    training[1]["label"][5] = 1 - training[1]["label"][5]
    return training


@pytest.mark.parametrize(
    ("sizes", "flags", "training", "message"),
    [
        (TINY, {"seed": 1}, lambda: batches(200), "trained with --seed=0, not 1"),
        (TINY, {"seed": 0}, one_label_flipped, "other samples"),
        (TINY, {"seed": 0}, lambda: batches(300), "other samples"),
        (TINY, {"seed": 0}, lambda: batches(100), "would end before"),
        (TINY.capped(200), {"seed": 0}, lambda: batches(200), "C1"),
    ],
)
def test_another_run_is_refused_and_leaves_the_checkpoint_alone(tmp_path, sizes, flags, training, message):
    dlrm_trainer().fit(batches(200), 9, Checkpoints(str(tmp_path), 9, {"seed": 0}))
    files = set(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=f"(?s)Cannot resume from .*{message}"):
        dlrm_trainer(sizes).fit(training(), 1, Checkpoints(str(tmp_path), 1, flags))
    assert set(tmp_path.rglob("*")) == files


def test_another_programs_checkpoint_is_refused(tmp_path):
    trainer = dlrm_trainer()
    te.save(trainer.model, tmp_path)
    with pytest.raises(UserError, match="another program"):
        trainer.fit(batches(80), 1, Checkpoints(str(tmp_path), 1, {}))


def test_a_diverged_model_is_not_saved(tmp_path):
    training = list(batches(80))
    training[1]["counts"][0, 0] = math.nan
    with pytest.raises(UserError, match="diverged"):
        dlrm_trainer().fit(training, 100, Checkpoints(str(tmp_path), 1, {}))
    assert te.load(dlrm_trainer().model, tmp_path)["position"][0] == 1
