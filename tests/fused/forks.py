"""Run as `python -m tests.fused.forks WAY WHEN`: prepares batches in a fork of a process that has used OpenMP.

It imports the package only inside functions, so that the fork can come first.
"""

import ctypes
import multiprocessing
import os
import signal
import sys

import numpy as np
import torch

BAGS = 1 << 16  # Both the library's sort and torch's own ops would use threads for so many.


def make_embedding():
    import torch_tpu_embed as te

    return te.TPUEmbedding(te.FeatureConfig(te.TableConfig(1000, 1, torch.nn.init.ones_)), te.SGD())


def prepare_each_kind(prepare, ids, weights, with_holes):
    import torch_tpu_embed as te

    signal.alarm(60)  # A child that hangs must not outlive the test.
    if prepare is None:
        prepare = make_embedding().prepare
    bags = te.Ragged.from_lists(ids.numpy()[:, None].tolist())
    batches = prepare(ids[:16384]), prepare(bags, te.Ragged(weights, bags.row_splits)), prepare(with_holes)
    assert list(map(repr, batches)) == [f"Batch(ids={count})" for count in (16384, BAGS, BAGS)], batches


def main(way, when):
    torch.set_num_threads(2)
    ids, weights = torch.from_numpy(np.arange(2 * BAGS) % 1000), torch.ones(BAGS).bfloat16()
    with_holes = torch.nested.nested_tensor_from_jagged(ids, 2 * torch.arange(BAGS + 1), torch.ones(BAGS).long())
    arguments = make_embedding().prepare if when == "after the import" else None, ids[:BAGS], weights, with_holes
    assert ("torch_tpu_embed" in sys.modules) == (when == "after the import") and "numba" not in sys.modules
    if way == "multiprocessing":
        child = multiprocessing.get_context("fork").Process(target=prepare_each_kind, args=arguments)
        child.start()
        child.join()
        return child.exitcode
    if child := (os.fork if way == "os" else ctypes.PyDLL(None).fork)():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return prepare_each_kind(*arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
