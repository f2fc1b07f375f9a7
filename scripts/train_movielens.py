"""Trains a recommender on 100,004 MovieLens ratings, and prints its test RMSE.

python scripts/train_movielens.py
python scripts/train_movielens.py --validate --learning_rate 0.1
"""

import numpy as np
import torch
from absl import flags
from movielens import ratings
from movielens.model import RatingModel
from training import cli, runtime
from training.rows import count, in_batches
from training.trainer import Trainer

EPOCHS = flags.DEFINE_integer("epochs", 8, "Passes over the ratings.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 1024, "Ratings in a step.", lower_bound=1)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 0.05, "Adagrad's.")
VALIDATE = flags.DEFINE_boolean("validate", False, "For tuning: score a tenth of the training rows, not the test rows.")
cli.require_rate(LEARNING_RATE)
flags.adopt_module_key_flags(cli)


def main() -> None:
    where = runtime.start(cli.DEVICE.value, shard=False)
    data = ratings.load(validate=VALIDATE.value)
    print(f"Training on {where.description}: {count(data.train):,} ratings, with {count(data.held_out):,} held out.")

    torch.manual_seed(cli.SEED.value)
    model = RatingModel(data.vocabularies, float(data.train["rating"].mean()), LEARNING_RATE.value, where.device)
    trainer = Trainer(model, model.dense_optimizer(), where, BATCH_SIZE.value)
    trainer.fit(
        ratings.shuffled(data.train, BATCH_SIZE.value, EPOCHS.value, cli.SEED.value),
        cli.LOG_EVERY.value,
        cli.checkpoints(batch_size=BATCH_SIZE.value, learning_rate=LEARNING_RATE.value, validate=VALIDATE.value),
    )

    predictions = trainer.predict(in_batches([data.held_out], BATCH_SIZE.value))
    errors = np.concatenate([predicted - rows["rating"] for rows, predicted in predictions])
    print(f"{'validation' if VALIDATE.value else 'test'} RMSE {np.sqrt(np.mean(errors**2)):.4f}")


if __name__ == "__main__":
    cli.run(main)
