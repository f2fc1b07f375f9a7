"""Takes a step on each batch from standard input, and prints its seconds. Its path leads to the first release."""

import importlib
import json
import sys

import safetensors.torch


def main(device: str, fields: str) -> None:
    contenders, workloads = (importlib.import_module(f"bench.{name}") for name in ("contenders", "workloads"))
    ours = contenders.Ours(workloads.Workload(*json.loads(fields)), device)
    while size := sys.stdin.buffer.readline():
        tensors = safetensors.torch.load(sys.stdin.buffer.read(int(size)))
        batch = [(tensors[str(number)], tensors[str(number + 1)]) for number in range(0, len(tensors), 2)]
        print(ours.time(ours.arrange(batch)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
