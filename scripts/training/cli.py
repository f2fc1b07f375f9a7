"""The flags that all the training scripts take, and how they end."""

import io
import math
import sys
from collections.abc import Callable, Sequence

import torch.distributed as dist
from absl import app, flags

from training import ranks
from training.checkpoints import Checkpoints
from training.errors import UserError

DEVICE = flags.DEFINE_enum(
    "device",
    "auto",
    ["auto", "xla", "cpu"],
    "xla is a TPU if there is one, else XLA's CPU device. cpu is plain PyTorch. auto is xla if it is installed.",
)
SEED = flags.DEFINE_integer("seed", 0, "Seeds everything random.", lower_bound=0, upper_bound=2**32 - 1)
LOG_EVERY = flags.DEFINE_integer("log_every", 100, "Steps between progress lines.", lower_bound=1)
CHECKPOINT_DIR = flags.DEFINE_string("checkpoint_dir", None, "Save to this folder, and resume from it.")
CHECKPOINT_EVERY = flags.DEFINE_integer("checkpoint_every", 500, "Steps between checkpoints.", lower_bound=1)
flags.register_validator(CHECKPOINT_DIR, lambda folder: folder != "", "it is empty; name a folder, or leave it out")


def require_rate(flag: flags.FlagHolder) -> None:
    flags.register_validator(flag, lambda rate: rate is None or 0 < rate < math.inf, "it must be a positive number")


def checkpoints(**run_flags: object) -> Checkpoints | None:
    """What --checkpoint_dir asks for. Resuming needs the same `run_flags` and --seed."""
    if CHECKPOINT_DIR.value is None:
        return None
    if ranks.torchrun_size() > 1 and not dist.is_initialized():
        raise UserError(
            "This script trains in one process, and torchrun's would remove each other's files in --checkpoint_dir. "
            "Start it without torchrun."
        )
    return Checkpoints(CHECKPOINT_DIR.value, CHECKPOINT_EVERY.value, {"seed": SEED.value, **run_flags})


def run(main: Callable[[], None], lists: Sequence[flags.FlagHolder] = ()) -> None:
    """Parses the flags and calls `main`. Each of `lists` takes all the words after it, as in `--data day_*`."""

    def checked_main(argv: list[str]) -> None:
        if argv[1:]:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}. See --help.")
        main()
        ranks.disconnect()

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # progress reaches a log file at once
    try:
        app.run(checked_main, _repeated(sys.argv, [f"--{flag.name}" for flag in lists]))
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _repeated(argv: list[str], lists: list[str]) -> list[str]:
    """`--data a b` as absl takes it: `--data a --data b`."""
    words, flag = argv[:1], ""
    for word in argv[1:]:
        if word.startswith("-"):
            flag = word.partition("=")[0]
        elif flag in lists and words[-1] != flag:
            words.append(flag)
        words.append(word)
    return words
