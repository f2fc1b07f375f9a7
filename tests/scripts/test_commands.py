"""The scripts as people run them."""

import dataclasses
import gzip
import re
import sys

import pytest
import torch
from dlrm.model import DLRM
from dlrm.sizes import SMALL
from training import runtime
from training.errors import UserError

import torch_tpu_embed as te
from tests.checkpoint.support import assert_same, snapshot
from tests.scripts.support import HEADER, TINY, batches, cells, clicks, launch, run, score, text

QUICK = ["--device=cpu", "--max_rows=1000"]


@pytest.mark.xla
def test_movielens_beats_svd_plus_plus_with_no_flags():
    lines = run("train_movielens.py")
    assert "XLA's CPU device" in lines[0] and "samples/s" in lines[1]
    assert score(lines, "test RMSE") <= 0.889


@pytest.mark.exhaustive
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


@pytest.mark.exhaustive
def test_dlrm_refuses_to_resume_with_other_keys(tmp_path):
    flags = ["train_dlrm.py", *QUICK, "--planted_rows=1000", "--checkpoint_dir", tmp_path]
    run(*flags)
    assert "was saved with keys=None" in run(*flags, "--keys=vocabulary", status=1)[-1]


def test_dlrm_with_vocabularies_gives_each_category_a_row():
    model = DLRM(dataclasses.replace(TINY, has_vocabularies=True), torch.device("cpu"))
    rows = next(iter(batches(100)))
    model.embedding(model.features(rows))
    assert model.embedding.tables["C1"].keys().tolist() == sorted(set(rows["categories"][:, 0].tolist()))


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_benchmark_of_keys_runs():
    lines = run("benchmark_keys.py", "--capacity=2000", "--steps=1", "--measures=plain,patterns,map,drift")
    assert len(lines) == 9 and all(float(line.split("|")[-2]) > 0 for line in lines[2:])


@pytest.mark.exhaustive
def test_dlrm_with_vocabularies_killed_and_resumed_ends_with_the_same_keys_and_weights(tmp_path):
    def tables(folder):
        model = DLRM(dataclasses.replace(SMALL.capped(1000), has_vocabularies=True), torch.device("cpu"))
        te.load(model, folder)
        return snapshot(model)

    flags = ["train_dlrm.py", *QUICK, "--keys=vocabulary", "--planted_rows=30000", "--checkpoint_dir"]
    assert score(run(*flags, tmp_path / "unbroken"), "test AUC") > 0.70
    with launch(*flags, tmp_path / "killed", "--checkpoint_every=10") as process:
        next(line for line in process.stdout if line.startswith("Saved"))
        process.kill()
    assert process.returncode < 0
    assert run(*flags, tmp_path / "killed")[2].startswith("Resuming after step")
    assert_same(unbroken := tables(tmp_path / "unbroken"), tables(tmp_path / "killed"))
    assert unbroken["embedding.tables.C1.vocabulary_last_seen"].min() > 10  # It has evicted all of its first keys.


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
