"""Damage is found, and named, before the model changes."""

import itertools
import json
import re
import shutil

import pytest

import torch_tpu_embed as te
from tests.checkpoint.support import (
    MANIFEST,
    Model,
    Run,
    assert_refused,
    loaded_number,
    numbered,
    read_manifest,
    rewrite_manifest,
)
from torch_tpu_embed._checkpoint import manifest
from torch_tpu_embed._checkpoint.folder import Folder, open_folder


@pytest.fixture
def saved(tmp_path):
    Run(Model()).train(1).save(tmp_path / "run")
    return tmp_path / "run"


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


DAMAGE = {
    "header bit": lambda file, data: file.write_bytes(flipped(data, 100)),
    "last bit": lambda file, data: file.write_bytes(flipped(data, 8 * len(data) - 1)),
    "cut": lambda file, data: file.write_bytes(data[:-1]),
    "emptied": lambda file, data: file.write_bytes(b""),
    "grown": lambda file, data: file.write_bytes(data + b" "),
    "missing": lambda file, data: file.unlink(),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("rules", [True, False], ids=["training", "serving"])
def test_every_data_file_is_checked(kind, rules, saved):
    model, files = Model(1, rules), list(saved.rglob("*.safetensors"))
    assert len(files) > 10
    for file in files:
        data = file.read_bytes()
        DAMAGE[kind](file, data)
        assert_refused(model, saved, ValueError, f"damaged: {re.escape(str(file))}")
        file.write_bytes(data)


def test_a_missing_data_folder_is_damage_and_not_absence(saved):
    shutil.rmtree(saved / read_manifest(saved)["folder"])
    assert_refused(Model(1), saved, ValueError, "safetensors is missing")


@pytest.mark.parametrize("kind", [kind for kind in DAMAGE if kind != "missing"])
def test_the_manifest_is_checked(kind, saved):
    DAMAGE[kind](saved / MANIFEST, (saved / MANIFEST).read_bytes())
    assert_refused(Model(1), saved, ValueError, f"damaged: {re.escape(str(saved / MANIFEST))}")


def test_no_bit_of_a_manifest_can_flip_unnoticed(tmp_path):
    te.save(te.Embedding(2, 1, optimizer=te.SGD()), tmp_path)
    data, folder = (tmp_path / MANIFEST).read_bytes(), open_folder(tmp_path)
    for bit in range(8 * len(data)):
        folder.read = lambda name, limit, bit=bit: flipped(data, bit)
        with pytest.raises(ValueError, match=MANIFEST):
            manifest.read(folder)


def test_a_later_format_asks_for_an_upgrade(saved):
    (saved / MANIFEST).write_text(json.dumps({"version": 3, "format": "torch-tpu-embed"}))
    assert_refused(Model(1), saved, ValueError, f"{MANIFEST} has format version 3, but .* Upgrade")


@pytest.mark.parametrize("text", ["[]", "null", '{"version": "1"}', "[" * 100_000], ids=lambda text: text[:9])
def test_other_json_is_not_a_manifest(text, saved):
    (saved / MANIFEST).write_text(text)
    assert_refused(Model(1), saved, ValueError, f"damaged: .*{MANIFEST}")


def test_a_manifest_has_a_size_limit(saved, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_BYTES", (saved / MANIFEST).stat().st_size + 1000)
    with pytest.raises(ValueError, match="Put the large lists and strings of extra into tensors"):
        te.save(Model(), saved, "x" * manifest.MAX_BYTES)
    assert te.load(Model(), saved)["step"] == 1
    monkeypatch.setattr(manifest, "MAX_BYTES", 100)
    assert_refused(Model(1), saved, ValueError, "longer than 100 bytes")


def renamed_file(name):
    def change(contents):
        old = next(iter(contents["files"]))
        contents.update(json.loads(json.dumps(contents).replace(json.dumps(old), json.dumps(name))))

    return change


def longest(contents):
    return max((array["chunks"] for array in contents["arrays"]), key=len)


INCONSISTENCIES = {
    "folder above": lambda m: m.update(folder=f"../run/{m['folder']}"),
    "absolute folder": lambda m: m.update(folder="/"),
    "file above": renamed_file("../../00000-000000.safetensors"),
    "absolute file": renamed_file("/00000-000000.safetensors"),
    "pattern": renamed_file("*.safetensors"),
    "unlisted file": lambda m: m["files"].popitem(),
    "lost chunk": lambda m: longest(m).pop(1),
    "lost last chunk": lambda m: longest(m).pop(),
    "repeated chunk": lambda m: longest(m).__setitem__(1, longest(m)[0]),
    "wrong stride": lambda m: [array.update(stride=2) for array in m["arrays"]],
    "zero stride": lambda m: m["arrays"][0].update(stride=0),
    "huge array": lambda m: m["arrays"][-1].update(shape=[2**40]),
    "negative shape": lambda m: m["arrays"][-1].update(shape=[-1]),
    "unknown dtype": lambda m: m["arrays"][0].update(dtype="load"),
    "unlisted slot": lambda m: m["tables"][0]["slots"].update(accumulators=999),
    "no rate": lambda m: m["tables"][0].update(group=None),
    "no model": lambda m: m.pop("model"),
    "unknown value": lambda m: m.update(extra={"pickle": "."}),
    "unlisted tensor": lambda m: m.update(extra={"tensor": 999}),
    "negative tensor": lambda m: m.update(extra={"tensor": -1}),
}


@pytest.mark.parametrize("kind", INCONSISTENCIES)
def test_a_manifest_with_a_right_checksum_must_still_make_sense(kind, saved):
    rewrite_manifest(saved, INCONSISTENCIES[kind])
    assert_refused(Model(1), saved, ValueError, f"damaged: .*{MANIFEST} (is not a valid|holds)")


def test_files_must_hold_what_the_manifest_says(saved):
    rewrite_manifest(saved, lambda m: m["arrays"][-1].update(dtype="int32"))
    assert_refused(Model(1), saved, ValueError, "safetensors does not hold the chunks that the manifest lists")


def test_keys_that_a_later_release_adds_are_ignored(saved):
    rewrite_manifest(saved, lambda m: [part.update(note=1) for part in (m, m["arrays"][0], m["tables"][0])])
    assert te.load(Model(1), saved)["step"] == 1


def test_a_save_that_overtakes_a_load_is_reported(saved, monkeypatch):
    read = Folder.read

    def overtaken(folder, name, limit):
        if name != MANIFEST:
            te.save(Model(2), saved)
        return read(folder, name, limit)

    monkeypatch.setattr(Folder, "read", overtaken)
    assert_refused(Model(1), saved, OSError, "was removed during the load, as by another save")


def overtake(patch, url, calls):
    """Another save replaces the checkpoint just before each of these calls, by number, to the store."""
    counter, is_saving = itertools.count(), []
    for name in ("read", "listing", "read_ranges"):

        def call(*arguments, original=getattr(Folder, name)):  # noqa: B008
            if not is_saving and next(counter) in calls:
                is_saving.append(True)
                te.save(numbered(2), url, 2)
                is_saving.clear()
            return original(*arguments)

        patch.setattr(Folder, name, call)


def test_a_save_at_any_moment_of_a_load_gives_either_checkpoint_or_says_to_load_again(url):
    outcomes = []
    while 1 not in outcomes:
        te.save(numbered(1), url, 1)
        with pytest.MonkeyPatch.context() as patch:
            overtake(patch, url, [len(outcomes)])
            try:
                outcomes.append(loaded_number(url))
            except (OSError, RuntimeError) as error:
                assert "as by another save. Load again" in str(error) and not isinstance(error, FileNotFoundError)
                outcomes.append("again")
    assert outcomes[:3] == [2, 2, "again"]


def test_a_load_gives_up_on_saves_that_never_pause(url, monkeypatch):
    te.save(numbered(1), url, 1)
    overtake(monkeypatch, url, range(1000))
    assert_refused(numbered(0), url, OSError, "keeps replacing the checkpoint in .*run. Load again")


def test_storage_that_fails_after_the_checks_says_what_has_happened(tmp_path, monkeypatch):
    te.save(Model(), tmp_path)
    monkeypatch.setattr(Folder, "read_ranges", lambda folder, ranges: [TimeoutError()] * len(ranges))
    with pytest.raises(RuntimeError, match=r"partly loaded, so load it again. .*safetensors could not be read"):
        te.load(Model(), tmp_path)
