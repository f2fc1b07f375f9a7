"""Trains MLPerf's DLRM-DCNv2 on Criteo click logs, sharded over all devices, and prints its test AUC.

python scripts/train_dlrm.py
python scripts/train_dlrm.py --model mlperf --data day_0.gz day_1.gz --test_data day_23.gz --checkpoint_dir run
python scripts/train_dlrm.py --model mlperf --preflight v5p:2x2x1
torchrun --standalone --nproc-per-node 2 scripts/train_dlrm.py --device cpu
"""

import dataclasses
import math
import os
import re
from collections.abc import Iterator
from itertools import chain, islice

import torch
from absl import flags
from dlrm import click_log, planted
from dlrm.auc import auc
from dlrm.model import DLRM, resumed_sizes
from dlrm.sizes import MODELS, Sizes
from training import cli, runtime
from training.checkpoints import saved_shapes
from training.errors import UserError
from training.ranks import Ranks
from training.rows import Rows, in_batches, split
from training.trainer import Trainer

import torch_tpu_embed as te

DATA = flags.DEFINE_multi_string("data", [], "Click logs, read in order. With none, clicks are made up.")
TEST_DATA = flags.DEFINE_multi_string("test_data", [], "Click logs to test on, in place of every tenth row of --data.")
PLANTED_ROWS = flags.DEFINE_integer("planted_rows", 400_000, "How many clicks to make up.", lower_bound=1)
MODEL = flags.DEFINE_enum("model", "small", list(MODELS), "small suits a laptop. mlperf has 204M rows of width 128.")
MAX_ROWS = flags.DEFINE_integer("max_rows", None, "Caps the rows of each table.", lower_bound=1)
KEYS = flags.DEFINE_enum("keys", "hashed", ["hashed", "vocabulary"], "vocabulary gives each category its own rows.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", None, "Over all devices. The default is --model's.", lower_bound=1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", None, "Adagrad's. The default is --model's.")
EPOCHS = flags.DEFINE_integer("epochs", 1, "Passes over the data.", lower_bound=1)
MAX_STEPS = flags.DEFINE_integer("max_steps", None, "Stops training after this step.", lower_bound=1)
PREFLIGHT = flags.DEFINE_string("preflight", None, "Instead of training, report on the tables on this TPU topology.")
cli.require_rate(LEARNING_RATE)
flags.adopt_module_key_flags(cli)


def chosen_sizes() -> Sizes:
    sizes = MODELS[MODEL.value]
    return dataclasses.replace(
        sizes.capped(MAX_ROWS.value or max(sizes.rows)),
        batch_size=BATCH_SIZE.value or sizes.batch_size,
        learning_rate=LEARNING_RATE.value or sizes.learning_rate,
        has_vocabularies=KEYS.value == "vocabulary",
    )


def checked_setup(sizes: Sizes, resumes: bool) -> dict[str, object]:
    """Checks the data, and returns what all ranks must have in common."""
    if TEST_DATA.value and not DATA.value:
        raise UserError("--test_data needs --data.")
    click_log.check([*DATA.value, *TEST_DATA.value])
    shared = (MODEL, PLANTED_ROWS, EPOCHS, MAX_STEPS, cli.SEED, cli.LOG_EVERY, cli.CHECKPOINT_EVERY)
    return {
        **{f"--{flag.name}": flag.value for flag in shared},
        **{f"the bytes of --{flag.name}": list(map(os.path.getsize, flag.value)) for flag in (DATA, TEST_DATA)},
        "whether --checkpoint_dir is given": cli.CHECKPOINT_DIR.value is not None,
        "whether --checkpoint_dir holds a checkpoint": resumes,
        **dataclasses.asdict(sizes),
    }


def batches(batch_size: int, ranks: Ranks, *, test: bool) -> Iterator[Rows]:
    """One pass over the training or the test samples."""
    if TEST_DATA.value:
        return in_batches(click_log.read(TEST_DATA.value if test else DATA.value, ranks), batch_size)
    if DATA.value:
        blocks = click_log.read(DATA.value, ranks)
    else:
        blocks = planted.read(PLANTED_ROWS.value, cli.SEED.value, ranks)
    return in_batches(split(blocks, held_out=test), batch_size)


def train(sizes: Sizes) -> None:
    where = runtime.start(cli.DEVICE.value, shard=True)
    shapes = saved_shapes(cli.CHECKPOINT_DIR.value) if cli.CHECKPOINT_DIR.value else {}
    sizes = resumed_sizes(sizes, shapes)
    where.ranks.require_same(lambda: checked_setup(sizes, resumes=bool(shapes)))
    if not DATA.value:
        print(f"No --data: making up {PLANTED_ROWS.value:,} clicks with a planted signal.")
    print(f"Training on {where.description}: {sum(sizes.rows):,} rows of width {sizes.bottom[-1]}.")

    torch.manual_seed(cli.SEED.value)
    model = DLRM(sizes, where.device, where.mesh, where.group)
    trainer = Trainer(model, model.dense_optimizer(), where, sizes.batch_size)
    checkpoints = cli.checkpoints(
        model=MODEL.value, max_rows=max(sizes.rows), batch_size=sizes.batch_size, learning_rate=sizes.learning_rate
    )
    epochs = chain.from_iterable(batches(sizes.batch_size, where.ranks, test=False) for _ in range(EPOCHS.value))
    trainer.fit(islice(epochs, MAX_STEPS.value), cli.LOG_EVERY.value, checkpoints)

    predictions = trainer.predict(batches(sizes.batch_size, where.ranks, test=True))
    print(f"test AUC {auc((rows['label'], logits) for rows, logits in predictions):.4f}")


def preflight(sizes: Sizes, topology: str) -> None:
    """Prints what the TPU compiler makes of the tables' step. On the meta device they take no memory."""
    shape = topology.partition(":")[2] or "2x2"  # a generation alone is one host
    chips = math.prod(int(size) for size in re.findall(r"[1-9][0-9]*", shape))
    model = DLRM(sizes, torch.device("meta"))
    samples = math.ceil(sizes.batch_size / chips)
    rows = next(in_batches(planted.read(samples, cli.SEED.value), samples))
    print(f"Compiling for {topology}: {sum(sizes.rows):,} rows, and {samples:,} made-up samples a chip.")
    try:
        report = te.preflight(model.embedding, model.features(rows), topology, sharded=True)
    except (ValueError, ImportError) as error:
        raise UserError(str(error)) from error
    print(report)
    if not report.fits:
        raise UserError(f"The tables do not fit {topology}. Use more chips, or a lower --max_rows or --batch_size.")


def main() -> None:
    if PREFLIGHT.value is None:
        train(chosen_sizes())
    else:
        preflight(chosen_sizes(), PREFLIGHT.value)


if __name__ == "__main__":
    cli.run(main, lists=[DATA, TEST_DATA])
