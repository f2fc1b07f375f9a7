"""Trains a model that finds movies for MovieLens users, and prints its test recall@20.

python scripts/train_retrieval.py
python scripts/train_retrieval.py --validate --learning_rate 0.02
"""

import numpy as np
import torch
from absl import flags
from movielens import histories, ratings
from movielens.towers import SHOWN, RetrievalModel
from training import cli, runtime
from training.errors import UserError
from training.rows import ABSENT
from training.trainer import DIVERGED, Trainer

EPOCHS = flags.DEFINE_integer("epochs", 160, "Passes over the users.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 671, "Users in a step. The default is all.", lower_bound=1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 0.01, "Adam's.")
VALIDATE = flags.DEFINE_boolean("validate", False, "For tuning: score a tenth of the training rows, not the test rows.")
cli.require_rate(LEARNING_RATE)
flags.adopt_module_key_flags(cli)
flags.set_default(cli.LOG_EVERY, 20)

K = 20


def main() -> None:
    where = runtime.start(cli.DEVICE.value, shard=False)
    data = histories.from_frame(ratings.read_frame(validate=VALIDATE.value))
    print(f"Training on {where.description}: {len(data.train):,} users and {len(data.titles):,} movies.")

    torch.manual_seed(cli.SEED.value)
    model = RetrievalModel(len(data.titles), LEARNING_RATE.value, where.device)
    Trainer(model, model.dense_optimizer(), where, BATCH_SIZE.value).fit(
        histories.guessing_games(data.train, SHOWN, BATCH_SIZE.value, EPOCHS.value, cli.SEED.value),
        cli.LOG_EVERY.value,
        cli.checkpoints(batch_size=BATCH_SIZE.value, learning_rate=LEARNING_RATE.value, validate=VALIDATE.value),
    )

    recommended = where.download(model.eval().recommend(data.train, K))
    if (recommended < 0).any():  # `top_k` returns no movie whose score is NaN.
        raise UserError(f"The scores are not finite. {DIVERGED}")
    show_some(data, recommended)
    split = "validation" if VALIDATE.value else "test"
    print(f"popularity's recall@{K} {histories.recall(histories.most_popular(data, K), data.held_out):.4f}")
    print(f"{split} recall@{K} {histories.recall(recommended, data.held_out):.4f}")


def show_some(data: histories.Histories, recommended: np.ndarray) -> None:
    for user in range(3):
        rated = data.train[user][data.train[user] != ABSENT]
        print(f"User {user + 1} rated {len(rated)} movies, such as {'; '.join(data.titles[one] for one in rated[:3])}")
        print(f"  and may like {'; '.join(data.titles[one] for one in recommended[user, :3])}")


if __name__ == "__main__":
    cli.run(main)
