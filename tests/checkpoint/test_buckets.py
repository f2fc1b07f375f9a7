"""Checkpoints through the real s3fs and gcsfs."""

import functools
import importlib.util
import itertools
import os
import re
import signal
import tempfile
import warnings
from datetime import timedelta

import fsspec
import pytest
import torch
import torch.distributed as dist

import torch_tpu_embed as te
from tests.checkpoint import buckets
from tests.checkpoint.buckets import refusal
from tests.checkpoint.support import (
    MANIFEST,
    assert_refused,
    assert_same,
    contents,
    loaded_number,
    numbered,
    snapshot,
    top_level,
    use_small_pieces,
)
from tests.distributed.worlds import LOOPBACK
from tests.support.devices import run_child

MISSING = [name for name in buckets.MODULES if not importlib.util.find_spec(name)]
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs the `buckets-test` extra: {MISSING} not installed")

PROTOCOLS = ["s3", "gs"]
ROWS = 40  # which take two files


@pytest.fixture(scope="module", params=PROTOCOLS)
def server(request):
    with buckets.serving(request.param) as server:
        yield server


@pytest.fixture
def url(server):
    return f"{server.new_bucket()}/run"


def save(number, url):
    te.save(numbered(number, ROWS), url, number)


def number_in(url):
    """0 if there is no checkpoint."""
    try:
        return loaded_number(url, ROWS)
    except FileNotFoundError:
        return 0


def put(url, data):
    fsspec.core.url_to_fs(url)[0].pipe_file(url, data)


def writes_manifest(request):
    return request.method in ("PUT", "POST") and b'"format": "torch-tpu-embed"' in request.get_data()


@pytest.mark.parametrize("name", ["", pytest.param("/run/", marks=pytest.mark.exhaustive), "/a[1]*/b c?é#%20"])
def test_it_saves_saves_again_and_loads(name, server):
    url = server.new_bucket() + name
    assert number_in(url) == 0
    for number in (1, 2):
        te.save(numbered(number, 400), url, number)  # more files than a page of a listing has
        assert loaded_number(url, 400) == number
    assert top_level(url) == ["te-data", MANIFEST]


@pytest.mark.exhaustive
def test_files_of_the_real_size(url, monkeypatch):
    """The clients choose their kind of request by its size."""
    monkeypatch.undo()  # of the small pieces
    for seed in (1, 2):
        torch.manual_seed(seed)
        saved, loaded = (te.Embedding(100_000, 64, optimizer=te.Adagrad()) for _ in range(2))
        te.save(saved, url)
    te.load(loaded, url)
    assert_same(snapshot(loaded), snapshot(saved))
    assert max(map(len, contents(url).values())) > 20 << 20


def test_other_objects_survive(url):
    own = {"notes.txt": b"1", f"te-data-{0:016}/notes.txt": b"2", "te-data-old/0-0.safetensors": b"3"}
    for name, data in own.items():
        put(f"{url}/{name}", data)
    for neighbour in (f"{url}2", f"{url}/best"):
        save(7, neighbour)
    save(1, url)
    save(2, url)
    assert {name: data for name, data in contents(url).items() if name in own} == own
    assert [number_in(one) for one in (url, f"{url}2", f"{url}/best")] == [2, 7, 7]


def test_the_empty_objects_that_tools_make_for_folders_do_no_harm(url):
    save(1, url)
    (data_folder,) = {name.partition("/")[0] for name in contents(url)} - {MANIFEST}
    for marker in (f"{url}/", f"{url}/{data_folder}/"):
        put(marker, b"")
    assert number_in(url) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        save(2, url)
    store, root = fsspec.core.url_to_fs(url)
    assert number_in(url) == 2 and not [name for name in store.find(f"{root}/{data_folder}") if "safetensors" in name]


def test_the_habits_of_other_releases_of_the_clients_do_no_harm(server, url, monkeypatch):
    """s3fs 2025.3 finds no empty bucket, gcsfs 2025.3 takes a marker for a file, and 2026.8.0 splits ranges."""
    store, root = fsspec.core.url_to_fs(url)
    info, cat_file = store.info, store.cat_file

    def older_info(path, **options):
        if "/" not in path:
            raise FileNotFoundError(path)
        return {"name": f"{root}/", "size": 0, "type": "file"} if path == root else info(path, **options)

    monkeypatch.setattr(store, "info", older_info)
    if server.protocol == "gs":
        monkeypatch.setattr(store, "cat_file", functools.partial(cat_file, concurrency=4))
    save(1, url)
    assert number_in(url) == 1


def test_a_name_that_the_client_cannot_list_is_not_taken_in_silence(server):
    bucket = server.new_bucket()
    if server.protocol == "s3":
        with pytest.raises(ValueError, match="only one slash after the bucket"):
            save(1, f"{bucket}//run")
        assert not contents(bucket)
        return
    for name in ("run#1", "run//"):
        with pytest.warns(UserWarning, match="older files remain, since the store cannot list"):
            save(1, f"{bucket}/{name}")
        assert number_in(f"{bucket}/{name}") == 1


@pytest.mark.parametrize("wrapper", ["", "simplecache::"])
def test_a_mistyped_bucket_is_not_a_first_start_and_is_not_made(wrapper, server):
    url, methods = f"{wrapper}{server.protocol}://mistyped/run", set()
    with server.failing(lambda request, apply: methods.add(request.method) or apply()):
        for call in (te.load, te.save):
            with pytest.raises(OSError, match="The bucket 'mistyped' of .* does not exist") as raised:
                call(numbered(1), url)
            assert not isinstance(raised.value, FileNotFoundError)
    assert methods <= {"GET", "HEAD"}


def test_a_user_who_may_touch_only_the_folder_can_save_and_load(server, url):
    def allow_the_folder(request, apply):
        return apply() if "run" in request.full_path or b'"name": "run/' in request.get_data() else refusal(403)

    with server.failing(allow_the_folder):
        assert number_in(url) == 0
        save(1, url)
        save(2, url)
        assert number_in(url) == 2


def test_what_is_not_a_folder_is_refused(server, url):
    put(url, b"mine")
    with pytest.raises(NotADirectoryError, match="run is a file"):
        save(1, url)
    version = "?versionId=1" if server.protocol == "s3" else "?generation=1&"
    for wrong in (f"{server.protocol}://", url + version):
        with pytest.raises(ValueError, match="is not a folder's URL"):
            save(1, wrong)


@pytest.mark.parametrize("size", [0, 100])
def test_a_cut_manifest_is_damage_and_can_be_replaced(size, url):
    save(1, url)
    put(f"{url}/{MANIFEST}", contents(url)[MANIFEST][:size])
    assert_refused(numbered(0, ROWS), url, ValueError, f"damaged: .*{MANIFEST}")
    save(2, url)
    assert (number_in(url), top_level(url)) == (2, ["te-data", MANIFEST])


class Fault:
    """Strikes at request number `first`, and lasts for `length` requests."""

    def __init__(self, first, length, strike):
        self._span, self._strike = range(first, first + length), strike
        self._counter, self.has_struck = itertools.count(), False

    def __call__(self, request, apply):
        if next(self._counter) not in self._span:
            return apply()
        self.has_struck = True
        return self._strike(apply)


FAULTS = {
    "one 429": (1, lambda apply: refusal(429)),
    "outage": (10**6, lambda apply: refusal(503)),
    "lost reply": (1, lambda apply: apply() and refusal(500)),
    "lost replies": (10**6, lambda apply: apply() and refusal(503)),
    "denied": (10**6, lambda apply: refusal(403)),
    "bad gateway": (1, lambda apply: refusal(502)),
    "invalid": (1, lambda apply: refusal(400, "The request is invalid.")),
}
GRID = [
    pytest.param(*case, marks=[] if case == ("gs", "lost reply", 1) else pytest.mark.exhaustive)
    for case in itertools.product(PROTOCOLS, FAULTS, (0, 1))
]


@pytest.mark.parametrize(("server", "kind", "old"), GRID, indirect=["server"], scope="module")
def test_an_error_at_any_request_of_a_save_leaves_the_old_or_the_new_checkpoint(kind, old, server):
    seen = set()
    for first in itertools.count():
        url, fault, allowed = f"{server.new_bucket()}/run", Fault(first, *FAULTS[kind]), {2}
        if old:
            save(old, url)
        with server.failing(fault), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                save(2, url)
            except OSError as error:
                assert url in str(error) and not isinstance(error, FileNotFoundError)
                allowed = {old, 2} if "lost" in kind else {old}
        seen.add(number := number_in(url))
        assert number in allowed
        if allowed == {2} and top_level(url).count("te-data") > 1:
            assert any(re.search(f"older files remain.*{url}", str(one.message)) for one in caught)
        if not fault.has_struck:
            break
    assert seen == {old, 2} and first > 8


def test_an_error_at_any_request_of_a_load_is_neither_absence_nor_damage(server, url):
    save(1, url)
    for first in itertools.count():
        model, fault = numbered(0, ROWS), Fault(first, *FAULTS["outage"])
        try:
            with server.failing(fault):
                te.load(model, url)
            break
        except OSError as error:
            assert url in str(error) and not isinstance(error, FileNotFoundError)
            assert_same(snapshot(model), snapshot(numbered(0, ROWS)))
        except RuntimeError as error:
            assert url in str(error) and "partly loaded" in str(error)
    assert not fault.has_struck and first > 8
    assert_same(snapshot(model), snapshot(numbered(1, ROWS)))


def test_a_manifest_that_lands_after_its_save_has_failed_finds_its_data(server, url):
    save(1, url)
    late = []

    def delay(request, apply):
        return (late.append(apply) or refusal(504)) if writes_manifest(request) else apply()

    with server.failing(delay), pytest.raises(OSError, match=MANIFEST):
        save(2, url)
    assert number_in(url) == 1
    late[0]()
    assert number_in(url) == 2


def test_a_manifest_whose_write_was_cancelled_is_an_error(server, url):
    save(1, url)
    cancelling = server.failing(lambda request, apply: refusal(499) if writes_manifest(request) else apply())
    with cancelling, pytest.raises(OSError, match=MANIFEST):
        save(2, url)
    assert number_in(url) == 1


def test_saves_go_on_where_nothing_may_be_deleted(server, url):
    save(1, url)
    with server.failing(lambda request, apply: refusal(403) if request.method == "DELETE" else apply()):
        for number in (2, 3):
            with pytest.warns(UserWarning, match=f"older files remain.*{url}"):
                save(number, url)
    assert number_in(url) == 3


def kill_at_each_request(protocol):
    """Each victim is killed once the server has applied one more of its requests, before it hears the answer."""
    use_small_pieces()
    with buckets.serving(protocol) as server:
        seen = []
        for first in itertools.count():
            save(1, url := f"{server.new_bucket()}/run")
            reading, writing = os.pipe()
            if not (victim := os.fork()):
                try:
                    os.read(reading, 1)
                    save(2, url)
                    os._exit(0)
                finally:
                    os._exit(1)

            def kill(apply, victim=victim):
                answer = apply()
                os.kill(victim, signal.SIGKILL)
                return answer

            with server.failing(Fault(first, 1, kill)):
                os.write(writing, b".")
                status = os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1])
            assert status in (0, -signal.SIGKILL)
            seen.append(number_in(url))
            save(3, url)
            assert (number_in(url), top_level(url)) == (3, ["te-data", MANIFEST])
            if status == 0:
                break
        assert seen == sorted(seen) and seen.count(1) > 3 and seen.count(2) > 3 and set(seen) == {1, 2}
        print(f"{first} kills on {protocol}: {seen}")


@pytest.mark.exhaustive
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_kill_at_any_request_of_a_save_leaves_the_old_or_the_new_checkpoint(protocol):
    print(run_child(kill_at_each_request, protocol, OMP_NUM_THREADS="1"))


def table(seed, **placement):
    torch.manual_seed(seed)
    return te.Embedding(101, 8, optimizer=te.Adagrad(initial_accumulator_value=seed), **placement)


def reshard(url):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (url, folder), 3, start_method="fork")


def _rank(rank, url, folder):
    """Two ranks take over from one process, and three from those."""
    use_small_pieces()
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 3, rank)
    for size in (2, 3):
        group = dist.new_group(list(range(size)))
        if rank < size:
            model = table(2, process_group=group)
            te.save(model, url, [*te.load(model, url), size])
        dist.barrier()


@pytest.mark.exhaustive
def test_it_reshards(url):
    te.save(table(1), url, [1])
    run_child(reshard, url, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=LOOPBACK)
    model = table(2)
    assert te.load(model, url) == [1, 2, 3]
    assert_same(snapshot(model), snapshot(table(1)))
    assert {name.split("/")[1][:5] for name in contents(url) if name != MANIFEST} == {"00000", "00001", "00002"}
