"""The command line: `python -m torch_tpu_embed selftest`."""

import argparse
import sys

from torch_tpu_embed._tpu.selftest import selftest


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_tpu_embed")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("selftest", help="check results, compiles and step time on this machine's device")
    parser.parse_args()
    return 0 if selftest() else 1


if __name__ == "__main__":
    sys.exit(main())
