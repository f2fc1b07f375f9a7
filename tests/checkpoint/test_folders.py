"""A save replaces a checkpoint whole or not at all, and touches nothing else."""

import errno
import itertools
import os
import random
import re
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import fsspec
import pytest
from tqdm import tqdm

import torch_tpu_embed as te
from tests.checkpoint.support import (
    MANIFEST,
    Model,
    assert_refused,
    contents,
    loaded_number,
    numbered,
    top_level,
    use_small_pieces,
)
from tests.support.devices import run_child
from torch_tpu_embed._checkpoint.folder import DiskFolder, Folder, open_folder


def test_no_checkpoint_is_a_missing_file(url):
    with pytest.raises(FileNotFoundError, match="There is no checkpoint in .*run"):
        te.load(Model(), url)
    store, root = fsspec.core.url_to_fs(url)
    store.makedirs(root)
    with pytest.raises(FileNotFoundError, match=MANIFEST):
        te.load(Model(), url)


def test_the_users_files_survive(url):
    store, root = fsspec.core.url_to_fs(url)
    own = {"manifest.json", "0-0.safetensors", "te-data-old/0-0.safetensors", f"te-data-{0:016}/notes.txt"}
    for name in own:
        store.makedirs(str(Path(root, name).parent), exist_ok=True)
        store.pipe_file(f"{root}/{name}", name.encode())
    te.save(numbered(7), f"{url}/best", 7)
    for number in (1, 2):
        te.save(numbered(number), url, number)
    assert {name: contents(url)[name] for name in own} == {name: name.encode() for name in own}
    assert (loaded_number(url), loaded_number(f"{url}/best")) == (2, 7)


@pytest.mark.parametrize("name", ["a[1]", "a*", "a?", "a b/é#%20", "a1/"])
def test_paths_are_not_patterns(name, url):
    te.save(numbered(7), f"{url}/a1", 7)
    for number in (1, 2):
        te.save(numbered(number), f"{url}/{name}", number)
    assert loaded_number(f"{url}/{name}") == 2
    assert loaded_number(f"{url}/a1") == (2 if name == "a1/" else 7)
    assert top_level(f"{url}/{name}") == ["te-data", MANIFEST]


def test_local_paths_of_every_form(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    te.save(numbered(1), Path("x::y"), 1)
    assert [loaded_number(path) for path in ("x::y", tmp_path / "x::y")] == [1, 1]
    (tmp_path / "x::y").rename("moved")
    (tmp_path / "link").symlink_to("moved")
    assert loaded_number(f"file://{tmp_path}/moved") == 1
    te.save(numbered(2), "link", 2)
    assert [loaded_number(path) for path in ("link", "moved")] == [2, 2]
    assert top_level("moved") == ["te-data", MANIFEST]


def test_what_is_not_a_folder_is_refused(tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    for call in (te.save, te.load):
        with pytest.raises(NotADirectoryError, match=r"model\.pt is a file"):
            call(Model(), tmp_path / "model.pt")
        with pytest.raises(TypeError, match="path must be"):
            call(Model(), None)
        with pytest.raises(ValueError, match="path is empty"):
            call(Model(), "")
    assert contents(tmp_path) == {"model.pt": b"mine"}


@pytest.mark.parametrize(
    "path",
    [
        Path("gs://bucket") / "run",
        "s3:/bucket/run",
        Path("simplecache::gs://bucket/run"),
        Path("/a", "gs://bucket/run"),
    ],
    ids=str,
)
def test_a_url_that_lost_a_slash_is_refused(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (te.save, te.load):
        with pytest.raises(ValueError, match=r"pass it as a str: '(gs|s3)://bucket/run'"):
            call(Model(), path)
    assert not list(tmp_path.iterdir())


def test_the_fix_for_a_file_url_that_lost_its_slashes_leads_to_the_same_folder(tmp_path):
    with pytest.raises(ValueError, match=re.escape(f"pass it as a str: 'file://{tmp_path}'")):
        te.save(Model(), Path(f"file://{tmp_path}"))


def test_a_path_object_that_stands_for_a_bucket_does_not_save_to_its_cache(tmp_path):
    class CloudPath:
        def __str__(self):
            return "s3://bucket/run"

        def __fspath__(self):
            return str(tmp_path)

    for call in (te.save, te.load):
        with pytest.raises(TypeError, match="as a str, not as a CloudPath: 's3://bucket/run'"):
            call(Model(), CloudPath())
    assert not list(tmp_path.iterdir())


def test_a_url_is_not_cut_at_two_colons(url):
    url = url if "://" in url else f"file://{url}"
    te.save(numbered(1), url, 1)
    with pytest.raises(ValueError, match="Choose a name without '::'"):
        te.save(numbered(2), f"{url}::best", 2)
    assert loaded_number(url) == 1


def test_a_store_that_misses_a_file_of_its_own_is_not_a_first_start(tmp_path):
    with pytest.raises(OSError, match=r"cannot be opened.*absent\.zip") as raised:
        te.load(Model(), f"zip://run::file://{tmp_path}/absent.zip")
    assert not isinstance(raised.value, FileNotFoundError)


def test_a_local_folder_may_still_have_a_colon_in_its_name(tmp_path):
    for path in (tmp_path / "note:" / "12:30", f"file://{tmp_path}/gs:/bucket"):
        te.save(numbered(1), path, 1)
        assert loaded_number(path) == 1


@pytest.mark.parametrize(("protocol", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_missing_client_names_its_extra(protocol, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, f"{extra}fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    with pytest.raises(ImportError, match=re.escape(f"pip install 'torch-tpu-embed[{extra}]'")):
        te.save(Model(), f"{protocol}://bucket/run")


def link_entries(source, target):
    target.mkdir()
    for entry in source.iterdir():
        (target / entry.name).symlink_to(entry)


COPIES = {
    "ln -s": link_entries,
    "cp -rs": lambda source, target: shutil.copytree(source, target, copy_function=os.symlink),
    "cp -rl": lambda source, target: shutil.copytree(source, target, copy_function=os.link),
}


@pytest.mark.parametrize("form", ["{}", "file://{}", "dir://{0.name}::file://{0.parent}"])
@pytest.mark.parametrize("kind", COPIES)
def test_a_save_changes_nothing_through_a_link(kind, form, tmp_path):
    te.save(numbered(1), tmp_path / "pretrained", 1)
    before = contents(tmp_path / "pretrained")
    COPIES[kind](tmp_path / "pretrained", tmp_path / "finetune")
    path = form.format(tmp_path / "finetune")
    assert loaded_number(path) == 1
    te.save(numbered(2), path, 2)
    assert contents(tmp_path / "pretrained") == before
    assert (loaded_number(path), top_level(tmp_path / "finetune")) == (2, ["te-data", MANIFEST])


def test_nor_does_a_store_that_has_links_and_no_rename(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_tpu_embed._checkpoint.folder.DiskFolder", Folder)
    test_a_save_changes_nothing_through_a_link("ln -s", "{}", tmp_path)


def test_a_cache_never_serves_an_old_manifest(url):
    cached = f"simplecache::{url if '://' in url else 'file://' + url}"
    for number in (1, 2):
        te.save(numbered(number), url, number)
        assert loaded_number(cached) == number


def test_links_named_like_leftovers_go_and_their_targets_stay(tmp_path):
    te.save(numbered(1), tmp_path / "other", 1)
    before, (data,) = contents(tmp_path / "other"), tmp_path.glob("other/te-data-*")
    (run := tmp_path / "run").mkdir()
    for number, target in enumerate([data, data.parent, run, "nowhere", f"te-data-{4:016}"]):
        (run / f"te-data-{number:016}").symlink_to(target)
    (run / "mine").symlink_to(data)
    te.save(numbered(2), run, 2)
    assert contents(tmp_path / "other") == before
    assert (loaded_number(run), top_level(run)) == (2, ["mine", "te-data", MANIFEST])


def test_a_link_to_a_checkpoint_that_has_gone_is_not_a_first_start(tmp_path):
    te.save(numbered(1), tmp_path / "pretrained", 1)
    link_entries(tmp_path / "pretrained", tmp_path / "finetune")
    (tmp_path / "latest").symlink_to("pretrained")
    shutil.rmtree(tmp_path / "pretrained")
    for name in ("finetune", "latest", "latest/best"):
        assert_refused(numbered(0), tmp_path / name, ValueError, "is a link to .*pretrained.*, which does not exist")
    with pytest.raises(ValueError, match="latest is a link to pretrained, which does not exist"):
        te.save(numbered(2), tmp_path / "latest", 2)
    te.save(numbered(2), tmp_path / "finetune", 2)
    assert (loaded_number(tmp_path / "finetune"), top_level(tmp_path / "finetune")) == (2, ["te-data", MANIFEST])


def test_table_names_never_become_paths(tmp_path):
    te.save(Model(), tmp_path / "run")
    pattern = rf"run/({MANIFEST}|te-data-\w+/[\d-]+\.safetensors)"
    assert all(re.fullmatch(pattern, name) for name in contents(tmp_path))


def test_a_save_replaces_a_damaged_checkpoint(tmp_path):
    te.save(numbered(1), tmp_path, 1)
    (tmp_path / MANIFEST).write_text("{")
    te.save(numbered(2), tmp_path, 2)
    assert (loaded_number(tmp_path), top_level(tmp_path)) == (2, ["te-data", MANIFEST])


def failing(patch, calls, count, error):
    """Makes call number `count`, among all those of the `(owner, name)` pairs, raise instead."""
    counter = itertools.count()
    for owner, name in calls:
        original = getattr(owner, name)

        def call(*arguments, original=original, **keywords):
            if next(counter) == count:
                raise error
            return original(*arguments, **keywords)

        patch.setattr(owner, name, call)


class Death(BaseException):
    """Stops a save without giving it a chance to tidy up."""


CHANGES = [
    (Folder, "write"),
    (DiskFolder, "write"),
    (os, "replace"),
    (Folder, "remove"),
    (Folder, "remove_empty_folder"),
]


@pytest.mark.parametrize("is_first", [True, False], ids=["first", "later"])
def test_a_save_can_die_before_any_of_its_changes(is_first, url):
    seen = []
    for count in itertools.count():
        path = f"{url}/{count}"
        if not is_first:
            te.save(numbered(1), path, 1)
        try:
            with pytest.MonkeyPatch.context() as patch:
                failing(patch, CHANGES, count, Death)
                te.save(numbered(2), path, 2)
            break
        except Death:
            pass
        try:
            seen.append(loaded_number(path))
        except FileNotFoundError:
            seen.append(0)
        te.save(numbered(3), path, 3)
        assert (loaded_number(path), top_level(path)) == (3, ["te-data", MANIFEST])
    assert len(seen) > 3 and seen == sorted(seen)
    assert set(seen) == ({0} if is_first else {1, 2})


def test_leftovers_go_before_new_files_need_their_space(url):
    for _ in range(3):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Death):
            failing(patch, CHANGES[:2], 2, Death)
            te.save(numbered(1), url, 1)
    assert top_level(url) == ["te-data"]


def test_a_disk_can_fill_at_any_file(tmp_path):
    te.save(numbered(1), tmp_path, 1)
    before = contents(tmp_path)
    for count in range(len(before)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left") as raised:
            failing(patch, [(os, "fsync")], count, OSError(errno.ENOSPC, "No space left on device"))
            te.save(numbered(2), tmp_path, 2)
        assert raised.value.errno == errno.ENOSPC and Path(raised.value.filename).is_relative_to(tmp_path)
        assert contents(tmp_path) == before
    assert raised.value.filename.endswith(MANIFEST)


def test_a_write_that_the_system_cuts_short(tmp_path):
    te.save(numbered(1), tmp_path, 1)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"File too large: .*\.safetensors"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
            te.save(numbered(2), tmp_path, 2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_a_commit_that_only_seems_to_fail_keeps_its_data(url, monkeypatch):
    te.save(numbered(1), url, 1)
    owner = type(open_folder(url))
    publish = owner.publish

    def lose_the_reply(*arguments, **keywords):
        publish(*arguments, **keywords)
        raise TimeoutError

    monkeypatch.setattr(owner, "publish", lose_the_reply)
    with pytest.raises(TimeoutError):
        te.save(numbered(2), url, 2)
    assert loaded_number(url) == 2


def test_old_files_that_cannot_be_removed_only_warn(url, monkeypatch):
    te.save(numbered(1), url, 1)
    failing(monkeypatch, [(Folder, "remove")], 0, PermissionError("in use"))
    with pytest.warns(UserWarning, match="older files remain"):
        te.save(numbered(2), url, 2)
    assert loaded_number(url) == 2


def kill_saves(folder, kills):
    """Each victim saves number after number, and writes a byte to a pipe before each."""
    use_small_pieces()
    rows, moments = 400, random.Random(0)
    te.save(numbered(0, rows), folder, 0)
    start = time.perf_counter()
    te.save(numbered(0, rows), folder, number := 0)
    seconds, interrupted = time.perf_counter() - start, 0
    for _ in range(kills):
        reading, writing = os.pipe()
        if not (victim := os.fork()):
            try:
                for following in itertools.count(number + 1):
                    model = numbered(following, rows)
                    os.write(writing, b".")
                    te.save(model, folder, following)
            finally:
                os._exit(1)
        os.close(writing)
        with open(reading, "rb") as pipe:
            pipe.read(1)
            time.sleep(moments.uniform(0, 3 * seconds))
            os.kill(victim, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1]) == -signal.SIGKILL
            finished = number + len(pipe.read())
        interrupted += top_level(folder).count("te-data") > 1
        number = loaded_number(folder, rows)
        assert number in (finished, finished + 1)
    te.save(numbered(0, rows), folder, 0)
    assert top_level(folder) == ["te-data", MANIFEST]
    print(f"{interrupted} of {kills} kills left a save unfinished")
    assert kills < 50 or interrupted > kills / 2


@pytest.mark.parametrize("kills", [5, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_kill_9_leaves_the_old_or_the_new_checkpoint(kills, tmp_path):
    print(run_child(kill_saves, str(tmp_path), kills, OMP_NUM_THREADS="1"))


def save_after_a_fork_dies_in_a_progress_bar(folder):
    te.save(numbered(0), folder, 0)
    lock = tqdm.get_lock()
    if not (victim := os.fork()):
        lock.acquire()
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(victim, 0)
    te.save(numbered(1), folder, 1)
    assert loaded_number(folder) == 1


def test_a_fork_that_is_killed_in_a_progress_bar_holds_up_no_save_or_load(tmp_path):
    run_child(save_after_a_fork_dies_in_a_progress_bar, str(tmp_path), timeout=120)


def test_older_files_are_removed_many_at_a_time(tmp_path):
    te.save(numbered(1), tmp_path)
    (older,) = tmp_path.glob("te-data-*")
    for path in older.iterdir():
        path.unlink()
    for number in range(64):
        (older / f"00001-{number:06}.safetensors").touch()
    shutil.copytree(older, tmp_path / "te-data-0123456789abcdef")  # as a save that was killed leaves
    all_at_once, remove = threading.Barrier(32, timeout=60), DiskFolder.remove

    def remove_together(*arguments):
        all_at_once.wait()
        remove(*arguments)

    with mock.patch.object(DiskFolder, "remove", remove_together):
        te.save(numbered(2), tmp_path, 2)
    assert loaded_number(tmp_path) == 2 and len(list(tmp_path.glob("te-data-*"))) == 1
