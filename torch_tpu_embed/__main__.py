"""The command line: `python -m torch_tpu_embed selftest`, `benchmark` or `describe PATH`."""

import argparse
import contextlib
import sys

from torch_tpu_embed._benchmark.command import MAX_ROWS, STEPS, benchmark
from torch_tpu_embed._checkpoint.describing import describe, verify
from torch_tpu_embed._tpu.selftest import TIME_LIMIT, selftest

_LONGEST_LIMIT = 86_400


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _LONGEST_LIMIT:
            return float(text)
    raise argparse.ArgumentTypeError(f"it must be a number of seconds above 0 and up to {_LONGEST_LIMIT}, not {text!r}")


def _count(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise argparse.ArgumentTypeError(f"it must be a whole number above 0, not {text!r}")


def _describe(path: str, verifies: bool) -> bool:
    """Prints a checkpoint's contents, or else what is wrong with it, and returns whether nothing is."""
    try:
        if not (problems := verify(path) if verifies else []):
            print(describe(path))
    except (ValueError, OSError, ImportError) as error:
        problems = [str(error)]
    if problems:
        print(*problems, sep="\n", file=sys.stderr)
    elif verifies:
        print("Every file matches its checksum.")
    return not problems


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_tpu_embed")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("selftest", help="check results, compiles and step time on this machine's device")
    check.add_argument("--timeout", type=_seconds, default=TIME_LIMIT, help="seconds for each check (%(default)g)")
    check.set_defaults(run=lambda options: selftest(options.timeout))

    timing = commands.add_parser(
        "benchmark", help="time a step on this machine's device, beside stock torch and FBGEMM"
    )
    timing.add_argument("--device", choices=["cpu", "cuda", "xla"], help="by default xla, or else cuda, or else cpu")
    timing.add_argument("--steps", type=_count, default=STEPS, help="timed steps for each contender (%(default)d)")
    timing.add_argument("--max-rows", type=_count, default=MAX_ROWS, help="the most rows of a table (%(default)d)")
    timing.set_defaults(run=lambda options: benchmark(options.device, options.steps, options.max_rows))

    listing = commands.add_parser("describe", help="list what a checkpoint holds")
    listing.add_argument("path", help="the checkpoint's folder, or its fsspec URL")
    listing.add_argument("--verify", action="store_true", help="read every file, and name those that are damaged")
    listing.set_defaults(run=lambda options: _describe(options.path, options.verify))

    options = parser.parse_args()
    return 0 if options.run(options) else 1


if __name__ == "__main__":
    sys.exit(main())
