"""Lightning's own Trainer takes a converted model to the stock model's weights."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torch_tpu_embed as te
from tests.checkpoint.test_ranks import shared_folder
from tests.distributed import worlds
from tests.distributed.worlds import as_under_torchrun, scenario

pytestmark = pytest.mark.filterwarnings("error:.*[Tt]able '")

SAMPLES = [([number % 7, 3 * number % 7, 5][: 1 + number % 3], number % 5, float(number % 2)) for number in range(12)]


def collate(samples):
    bags, users, labels = zip(*samples)
    return {"tags": te.Ragged.from_lists(bags), "users": torch.tensor(users), "labels": torch.tensor(labels)}


def make_model(tables=None, **placement):
    """The `tables` are stock, "sparse" or have a "rule"."""
    lightning = pytest.importorskip("lightning")  # It is slow to import, so collecting the tests leaves it alone.

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.tags, self.users = nn.EmbeddingBag(7, 4, include_last_offset=True), nn.Embedding(5, 4)
            self.head = nn.Linear(4, 1)

        def training_step(self, batch, index):
            tags = self.tags(batch["tags"].values, batch["tags"].row_splits)
            loss = (self.head(tags * self.users(batch["users"]))[:, 0] - batch["labels"]).square().mean()
            self.log("loss", loss, batch_size=2)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            if tables == "rule":
                optimizer = te.EmbeddingOptimizer(self, dense=optimizer)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    torch.manual_seed(0)
    return (
        te.convert(Model(), te.SGD(0.1) if tables == "rule" else None, sparse=True, **placement) if tables else Model()
    )


def fit(model, folder, epochs, resume_from=None, **options):
    from lightning.pytorch import Trainer

    trainer = Trainer(accelerator="cpu", default_root_dir=folder, max_epochs=epochs, **options)
    trainer.fit(model, DataLoader(SAMPLES, batch_size=2, collate_fn=collate), ckpt_path=resume_from)
    return trainer


def assert_trained_as_stock(model, folder, epochs, **options):
    stock = make_model()
    before = stock.users.weight.detach().clone()
    fit(stock, folder, epochs, **options)
    assert (stock.users.weight - before).abs().max() > 1e-3
    torch.testing.assert_close(dict(model.state_dict()), dict(stock.state_dict()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("tables", ["sparse", "rule"])
def test_with_its_defaults(tables, tmp_path):
    model = make_model(tables)
    fit(model, tmp_path, 2)
    assert_trained_as_stock(model, tmp_path, 2)


@pytest.mark.parametrize("algorithm", ["norm", pytest.param("value", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("tables", ["sparse", "rule"])
def test_with_clipping_accumulation_and_a_resume(tables, algorithm, tmp_path):
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    first = fit(make_model(tables), tmp_path, 1, **options)
    model = make_model(tables)
    fit(model, tmp_path, 2, first.checkpoint_callback.best_model_path, **options)
    assert_trained_as_stock(model, tmp_path, 2, **options)


@scenario(["gloo2"])
def two_ranks_with_clipping_reach_stocks_weights(world):
    options = {"strategy": "ddp", "devices": 2, "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    with as_under_torchrun(world), shared_folder() as folder:
        late = make_model()
        late.setup = lambda stage: te.convert(late, sparse=True, **world.placement)
        for model in (late, make_model("rule", **world.placement)):
            fit(model, folder, 2, **options)
            assert len(te.table_parameters(model)) == 2
            assert_trained_as_stock(model, folder, 2, **options)


@pytest.mark.parametrize("case", worlds.cases(globals()))
def test_on_two_ranks(case, check_scenario):
    pytest.importorskip("lightning")
    check_scenario(case)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_its_monitors_and_its_batch_transfer(precision, tmp_path):
    model = make_model()
    from lightning.pytorch.callbacks import LearningRateMonitor

    model.tags = te.EmbeddingBag(7, 4, include_last_offset=True, optimizer=te.SGD(0.2, weight_decay_factor=0.01))
    model.users, model.spare = (te.Embedding(5, 4, optimizer=te.Adagrad(0.3)) for _ in range(2))
    model.configure_optimizers = lambda: te.EmbeddingOptimizer(model, dense=torch.optim.AdamW(model.parameters()))
    before = model.tags.weight.detach().clone()
    monitor = LearningRateMonitor(log_momentum=True, log_weight_decay=True)
    fit(model, tmp_path, 1, callbacks=[monitor], log_every_n_steps=1, precision=precision)
    assert [rates[-1] for rates in monitor.lrs.values()] == [0.2, 0.3, 0.3, 0.001]
    assert list(monitor.last_weight_decay_values.values()) == [0.01, 0, 0, 0.01]
    assert (model.tags.weight.detach() - before).abs().max() > 0.05


def test_a_ragged_is_moved_with_its_batch(device):
    pytest.importorskip("lightning")
    from lightning.pytorch.utilities import move_data_to_device

    tags, table = collate(SAMPLES)["tags"], te.EmbeddingBag(7, 4, optimizer=te.SGD(), device=device)
    moved = move_data_to_device({"tags": tags}, torch.device(device))["tags"]
    assert moved.values.device.type == device and tags.values.is_cpu
    torch.testing.assert_close(table(moved).cpu(), table(tags).cpu())
