"""Which save a folder holds: a commit replaces it in one step, and a sweep removes the files of all others."""

import contextlib

from torch_tpu_embed._callers import warn
from torch_tpu_embed._checkpoint import manifest
from torch_tpu_embed._checkpoint.chunks import size_problem
from torch_tpu_embed._checkpoint.folder import Folder
from torch_tpu_embed._checkpoint.manifest import Manifest, damaged

_READS = 3  # of a manifest that saves keep replacing


def read_committed(folder: Folder) -> Manifest:
    """The manifest of the folder's save, once each of its files is found to have the right size."""
    saved = manifest.read(folder)
    for _ in range(_READS):
        if not (problem := size_problem(folder, saved)):
            return saved
        earlier, saved = saved, manifest.read(folder)
        if saved.folder == earlier.folder:  # no other save has swept the files away
            raise damaged(problem)
    raise OSError(f"Another process keeps replacing the checkpoint in {folder.describe()}. Load again.")


def commit(folder: Folder, saved: Manifest) -> bool:
    """Makes `saved` the folder's save. It returns whether it could read that back, so that older ones can go."""
    manifest.check(saved)
    if problem := size_problem(folder, saved):
        raise OSError(
            f"The checkpoint was not saved: {problem}. Every rank must pass the same folder, on storage that they "
            "all see, and nothing else may save there at the same time."
        )
    folder.publish(manifest.NAME, manifest.render(saved), scratch=f"{saved.folder}/{manifest.NAME}")
    try:
        if _live_data(folder) == saved.folder:
            return True
    except (OSError, ValueError) as error:
        _warn_of_older_files(error)
        return False
    # gcsfs reports a write that the server cancelled as done.
    raise OSError(
        f"The checkpoint was not saved: {folder.describe(manifest.NAME)} is not the one just written. The store lost "
        "the write, or something else saves there at the same time."
    )


def remove_older(folder: Folder, live: str) -> None:
    """Removes every save but the one that was just committed, whose data folder is `live`."""
    try:
        if live not in _remove_all_but(folder, live):  # gcsfs lists `run` for `run#1` or `run//`
            warn(
                f"The checkpoint was saved, but older files remain, since the store cannot list "
                f"{folder.describe()}. Choose a name that does not end in '//', or in '#' and a number."
            )
    except (OSError, ValueError) as error:
        _warn_of_older_files(error)


def _warn_of_older_files(error: Exception) -> None:
    warn(f"The checkpoint was saved, but older files remain until the next save: {error}")


def sweep(folder: Folder) -> None:
    """Removes what it can of every save but the one that the manifest names. `remove_older` warns of the rest.

    Nothing goes if the manifest cannot be read, or may yet be replaced, since any of the data may then be its own.
    """
    if not folder.may_publish_late:
        with contextlib.suppress(OSError, ValueError):
            _remove_all_but(folder, _live_data(folder))


def _live_data(folder: Folder) -> str | None:
    """The name of the data folder that the manifest names, if there is a manifest."""
    try:
        return manifest.read(folder).folder
    except FileNotFoundError:
        return None


def _remove_all_but(folder: Folder, live: str | None) -> list[str]:
    """Returns the names that it found in the folder."""
    entries = folder.listing()
    for name, entry in entries.items():
        if name == live or not manifest.DATA_FOLDER.fullmatch(name):
            continue
        if entry.is_link:  # what it leads to belongs to another checkpoint
            folder.remove(name)
            continue
        files = folder.listing(name)
        ours = [file for file in files if manifest.DATA_FILE.fullmatch(file) or file == manifest.NAME]
        folder.remove_all([f"{name}/{file}" for file in ours])
        if len(ours) == len(files):
            folder.remove_empty_folder(name)
    return list(entries)
