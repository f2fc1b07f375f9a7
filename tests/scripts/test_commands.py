"""The scripts as people run them."""

import gzip
import re
import sys

import pytest
from training import runtime
from training.errors import UserError

from tests.scripts.support import HEADER, cells, clicks, launch, run, score, text

QUICK = ["--device=cpu", "--max_rows=1000"]


@pytest.mark.xla
def test_movielens_beats_svd_plus_plus_with_no_flags():
    lines = run("train_movielens.py")
    assert "XLA's CPU device" in lines[0] and "samples/s" in lines[1]
    assert score(lines, "test RMSE") <= 0.889


def test_movielens_resumes_into_a_longer_run(tmp_path):
    flags = ["train_movielens.py", "--device=cpu", "--validate"]
    run(*flags, "--epochs=1", "--checkpoint_dir", tmp_path)
    resumed = run(*flags, "--epochs=2", "--checkpoint_dir", tmp_path)
    assert resumed[1].startswith("Resuming after step 80,")
    assert score(resumed, "validation RMSE") == score(run(*flags, "--epochs=2"), "validation RMSE")


@pytest.mark.parametrize(
    "flags",
    [[*QUICK, "--planted_rows=50000"], pytest.param([], marks=[pytest.mark.exhaustive, pytest.mark.xla])],
    ids=["quick", "defaults"],
)
def test_dlrm_killed_and_resumed_ends_at_the_same_auc(tmp_path, flags):
    unbroken = run("train_dlrm.py", *flags)
    assert "planted signal" in unbroken[0] and score(unbroken, "test AUC") > 0.70
    flags = [*flags, "--checkpoint_dir", tmp_path, "--checkpoint_every=20"]
    with launch("train_dlrm.py", *flags) as process:
        next(line for line in process.stdout if line.startswith("Saved"))
        process.kill()
    assert process.returncode < 0
    resumed = run("train_dlrm.py", *flags)
    assert resumed[2].startswith("Resuming after step") and resumed[-1] == unbroken[-1]


def test_dlrm_trains_alike_on_one_csv_and_on_compressed_days(tmp_path):
    table, paths = cells(clicks(700)), [tmp_path / name for name in ("all.csv", "day,0", "day_1.gz", "test")]
    paths[0].write_text(text([HEADER, *table[:500]], ";"))
    paths[1].write_text(text(table[:123], "\t"))
    paths[2].write_bytes(gzip.compress(text(table[123:500], "\t").encode()))
    paths[3].write_text(text(table[500:], "\t"))
    flags = [*QUICK, "--batch_size=64", "--test_data", paths[3]]
    one = run("train_dlrm.py", "--data", paths[0], *flags)
    two = run("train_dlrm.py", "--data", *paths[1:3], *flags)
    assert one[1].split()[:4] == two[1].split()[:4] and one[1].split()[1] == "8"
    assert score(one, "test AUC") == score(two, "test AUC")


def test_a_bad_row_met_during_training_ends_it_without_a_traceback(tmp_path):
    path = tmp_path / "day_0"
    path.write_text(text(cells(clicks(1000)), "\t") * 12 + "1\t2\t3\n")
    assert run("train_dlrm.py", "--data", path, *QUICK, status=1)[-1] == (
        f"error: {path}, line 12001: expected 40 fields separated by '\\t', but found 3."
    )


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--model=mlperf"], marks=pytest.mark.exhaustive)], ids=["small", "mlperf"]
)
def test_preflight_reports_instead_of_training(flags):
    report = "\n".join(run("train_dlrm.py", "--preflight=v5p:2x2x2", *flags))
    print(report)
    assert "sharded over 8 chips" in report and re.search(r"fits +yes\nin place +yes", report)
    assert "AUC" not in report


def test_without_torch_xla_the_plain_backend_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)  # how Python marks a module as absent
    where = runtime.start("auto", shard=True)
    assert where.device.type == "cpu" and "torch-xla is not installed" in where.description
    with pytest.raises(UserError, match="needs torch-xla"):
        runtime.start("xla", shard=True)
