"""The compiled code in other processes: on disk, after a fork and in loader workers."""

import math
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba.core.event
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tpu_embed as te
from tests.fused.support import make, train
from tests.support.devices import ROOT, run_child
from torch_tpu_embed._compiled import jit, process, sources
from torch_tpu_embed._inputs import sorting


def _train():
    return [one.numpy() for one in train(make(te.Adagrad(0.1), 16, [5000]), [5000], bags=1000, longest=20)]


def _fork_and_compare():
    torch.set_num_threads(3)
    model = make(te.Adagrad(0.1), 16, [5000])
    with numba.core.event.install_recorder("numba:compile") as compiles:
        expected = _train()
    assert compiles.buffer == [] and "torch_xla" not in sys.modules

    ids = [[torch.randint(5000, (2000, 10))] * 2 for _ in range(2)]
    loader = DataLoader(ids, None, collate_fn=model.prepare, num_workers=1, multiprocessing_context="fork")
    for batch, own in zip(loader, ids):
        assert torch.equal(model(batch)[0], model(own)[0])

    # torch's own parallel ops would hang here, so the child only looks rows up.
    def look_up():
        with torch.no_grad():
            os._exit(0 if np.array_equal(model(ids[0])[0].numpy(), rows) else 1)

    rows = model(ids[0])[0].detach().numpy()
    child = multiprocessing.get_context("fork").Process(target=look_up)
    child.start()
    child.join()
    assert child.exitcode == 0 and expected


def test_a_later_process_compiles_nothing_and_its_forks_work():
    _train()
    run_child(_fork_and_compare)


@pytest.mark.parametrize(
    ("way", "when"),
    [
        ("multiprocessing", "after the import"),
        ("os", "before the import"),
        pytest.param("multiprocessing", "before the import", marks=pytest.mark.exhaustive),
        pytest.param("os", "after the import", marks=pytest.mark.exhaustive),
        pytest.param("libc", "after the import", marks=pytest.mark.exhaustive),
        pytest.param("libc", "before the import", marks=pytest.mark.exhaustive),
    ],
)
def test_a_fork_before_any_lookup_can_prepare(way, when):
    done = subprocess.run([sys.executable, "-m", "tests.fused.forks", way, when], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]


def _tell_forks_without_proc():
    process._STATUS = Path(os.devnull, "missing")
    assert not process.is_forked() and not process._started_as_a_fork()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(process._started_as_a_fork) and pool.apply(process.is_forked)


def test_only_a_fork_gives_up_openmp_and_a_pool_is_known_without_proc():
    run_child(_tell_forks_without_proc)


def _repeat():
    repeated = sorting.repeat(np.array([7, 8], np.int32), np.array([0, 2, 3], np.int32))
    assert repeated.tolist() == [7, 7, 8]


@pytest.mark.exhaustive
def test_ranks_may_start_together_and_a_short_file_is_passed_over(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: run_child(_train, NUMBA_CACHE_DIR=str(tmp_path)), range(3)))
    files = list(tmp_path.rglob("*.nbc"))
    assert files
    run_child(_fork_and_compare, NUMBA_CACHE_DIR=str(tmp_path))
    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    run_child(_train, NUMBA_CACHE_DIR=str(tmp_path))


def _mend_damaged_files():
    def compiles():
        with numba.core.event.install_recorder("numba:compile") as recorder:
            assert jit.kernel(_double)(21) == 42
        return bool(recorder.buffer)

    assert compiles() and not compiles()
    for suffix in ("nbc", "nbi", "sha256"):
        (file,) = Path(os.environ["NUMBA_CACHE_DIR"]).rglob(f"*.{suffix}")
        whole = file.read_bytes()
        start = whole.find(b"\x7fELF") + 65 if suffix == "nbc" else 8  # Zeros in the machine code leave a valid pickle.
        file.write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
        assert compiles() and not compiles()


def _double(number: int) -> int:
    return 2 * number


def test_a_damaged_file_is_never_run_and_is_replaced(tmp_path):
    run_child(_mend_damaged_files, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.fixture
def package(tmp_path):
    """A copy of the package, which a test may upgrade."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "xla_utils", tmp_path / "xla_utils", ignore=ignored)
    return shutil.copytree(ROOT / "torch_tpu_embed", tmp_path / "torch_tpu_embed", ignore=ignored)


def test_the_key_follows_imports_and_there_is_none_after_a_change_under_the_process(package, monkeypatch):
    def key(file, imported_at=math.inf):
        monkeypatch.setattr(process, "IMPORTED_AT", imported_at)
        sources._read.cache_clear()
        return sources.digest(package / file)

    monkeypatch.setattr(sources, "_PACKAGE", package)
    for kernel, changed, matters in [
        ("_fused/rule.py", "_rules/trace.py", True),
        ("_fused/loops.py", "_plan.py", True),
        ("_inputs/sorting.py", "_torch_compat.py", True),
        ("_inputs/sorting.py", "_rules/trace.py", False),
    ]:
        before = key(kernel)
        with (package / changed).open("a") as file:
            file.write("# changed\n")
        assert before and (key(kernel) != before) == matters
    assert key("_fused/rule.py", imported_at=(package / "_rules/trace.py").stat().st_ctime - 1e-3) is None


STEP = """
import pathlib, sys, torch, torch_tpu_embed as te
if sys.argv[1] == "upgrade":
    file = pathlib.Path("torch_tpu_embed/_rules/trace.py")
    file.write_text(file.read_text().replace("a - alpha * b", "a + alpha * b"))
table = te.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False, optimizer=te.SGD(1.0))
optimizer = te.EmbeddingOptimizer(table)
table(torch.tensor([0])).sum().backward()
optimizer.step()
print(table.weight.item())
"""


@pytest.mark.exhaustive
def test_an_upgrade_never_runs_the_old_arithmetic(package):
    """The second process upgrades the files after its import, so its own code must not be kept under their key."""
    commands = [[sys.executable, "-c", STEP, action] for action in ("step", "upgrade", "step")]
    assert [float(subprocess.check_output(command, cwd=package.parent)) for command in commands] == [-1, -1, 1]


def test_numba_may_not_be_switched_off(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(RuntimeError, match=r"NUMBA_DISABLE_JIT.*Unset it"):
        jit.kernel(_double)(21)


def test_it_works_where_no_folder_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    only_there = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    run_child(_repeat, NUMBA_CACHE_DIR=str(tmp_path / "file" / "folder"), **only_there)
