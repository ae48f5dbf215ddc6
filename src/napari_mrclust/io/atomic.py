"""Write files and directories atomically.

Output is written to a hidden staging directory on the same file system, and then
renamed.
"""

import ctypes
import errno
import os
import platform
import secrets
import shutil
import sys
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from ..core.errors import InputError

LOCK_FILE_NAME = ".mrclust-lock"
"""Name of the file that the writer of a directory locks; see `io.writing`."""
_STAGING_PATTERN = ".mrclust-*-*-*"
_STAGING_PREFIX = f".mrclust-{zlib.crc32(platform.node().encode()):08x}-"
"""Identifies this host, because the process ID that follows is unique only on it."""
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_CAN_EXCHANGE = sys.platform == "linux"


class WriteError(InputError):
    """The disk is full, or the output path is not writable."""


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory; on success, move it to `path`."""
    path = path.absolute()
    with _create_staging_directory(path, path.parent) as staging_directory:
        staged_path = staging_directory / "new" / path.name
        staged_path.parent.mkdir()
        yield staged_path
        _replace_path(staged_path, path)


@contextmanager
def stage_directory(
    directory: Path, stale_paths: Collection[str] = ()
) -> Iterator[Path]:
    """Yield an empty directory; on success, move its contents into `directory`.

    `stale_paths` holds the relative POSIX paths of an earlier output, which are
    removed. Their parent directories are merged with the new ones, so other files in
    them stay. If `directory` holds nothing else and the file system supports it, the
    two outputs are exchanged in one system call. Otherwise all old entries are moved
    out before any new one is moved in, so the two never mix.
    """
    directory = directory.resolve()
    clean_up_staging(directory)
    stage_inside = not _CAN_EXCHANGE or _must_keep_directory(directory, stale_paths)
    # Outside `directory`, its permissions do not protect the staged files.
    location, mode = (directory, 0o777) if stage_inside else (directory.parent, 0o700)
    with _create_staging_directory(directory, location, mode) as staging_directory:
        new_output = staging_directory / "new"
        new_output.mkdir()
        yield new_output
        directory.mkdir(parents=True, exist_ok=True)
        if (
            not stage_inside
            and not _must_keep_directory(directory, stale_paths)
            and _swap_keeping_lock(new_output, directory)
        ):
            return
        # Other files may have been added to `directory` during the write.
        with _create_staging_directory(directory, directory) as inner_staging:
            _replace_entries(
                directory, new_output.rename(inner_staging / "new"), stale_paths
            )


def _replace_entries(
    directory: Path, staged: Path, stale_paths: Collection[str]
) -> None:
    """Move replaced entries to "old", then commit by renaming `staged` to "ready"."""
    parents, backup = _get_parent_paths(stale_paths), staged.with_name("old")
    replaced = {*stale_paths, *_list_entries(staged, parents)}
    names = _list_entries(directory, parents)
    for name in parents.intersection(names):
        if (staged / name).is_dir():
            raise OSError(errno.ENOTDIR, f"'{name}' in it is not a directory")
    backup.mkdir()
    for name in reversed(names):
        if name in replaced:
            (backup / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).rename(backup / name)
    for name in sorted(parents, reverse=True):
        if (backup / name).is_dir():
            with suppress(OSError):  # it holds other files
                (directory / name).rmdir()
    staged.rename(staged.with_name("ready"))


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with stage_output(path) as staged_path:
        # A file's name, and so a channel's, may hold bytes that are not UTF-8.
        staged_path.write_text(text, encoding="utf-8", errors="replace", newline="")


def clean_up_staging(directory: Path) -> None:
    """Commit or roll back the staging directories of dead processes on this host."""
    for staging_directory in directory.glob(f"{_STAGING_PREFIX}*-*"):
        pid = staging_directory.name.removeprefix(_STAGING_PREFIX).partition("-")[0]
        if pid.isdigit() and int(pid) != os.getpid():
            import psutil

            if not psutil.pid_exists(int(pid)):
                with suppress(OSError):  # it is another user's, or just cleared
                    _commit_or_roll_back(staging_directory)


def find_pending_commits(directory: Path) -> list[Path]:
    """Find staging directories, of any process or host, that are replacing entries."""
    return [
        staging_directory
        for staging_directory in directory.glob(_STAGING_PATTERN)
        if any((staging_directory / name).is_dir() for name in ("old", "ready"))
    ]


def finish_pending_commits(directory: Path) -> None:
    """Commit or roll back every pending commit. The caller must hold the lock."""
    for staging_directory in find_pending_commits(directory):
        _commit_or_roll_back(staging_directory)


@contextmanager
def translate_write_errors(output_path: Path) -> Iterator[None]:
    """Re-raise an `OSError` as a `WriteError` that names `output_path`."""
    try:
        yield
    except (OSError, WriteError) as error:
        # A nested write would name a staging path, which the user never sees.
        cause = error.__cause__ if isinstance(error, WriteError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise WriteError(f"'{output_path}' cannot be written: {reason}.") from cause


@contextmanager
def _create_staging_directory(
    output_path: Path, parent: Path, mode: int = 0o777
) -> Iterator[Path]:
    """Yield a hidden directory in `parent`, or in its nearest existing ancestor."""
    with translate_write_errors(output_path):
        existing = next(p for p in (parent, *parent.parents) if p.exists())
        clean_up_staging(existing)
        # Not mkdtemp: on Windows its mode 0o700 sets an owner-only ACL, which the
        # staged files inherit and keep when they are renamed.
        staging_directory = (
            existing / f"{_STAGING_PREFIX}{os.getpid()}-{secrets.token_hex(4)}"
        )
        staging_directory.mkdir(mode)
        try:
            yield staging_directory
        finally:
            _commit_or_roll_back(staging_directory)


def _commit_or_roll_back(staging: Path) -> None:
    """Move "ready" (the new output) or else "old" to the parent; remove `staging`."""
    output = staging / "ready" if (staging / "ready").is_dir() else staging / "old"
    if output.is_dir():
        _merge_directory(output, staging.parent)
    if output.name == "ready":  # first, or a kill could restore "old"
        shutil.rmtree(staging / "old", ignore_errors=True)
    shutil.rmtree(staging, ignore_errors=True)


def _merge_directory(source: Path, target: Path) -> None:
    """Move the entries of `source` that `target` lacks, recursively."""
    for entry in _list_in_commit_order(source):
        destination = target / entry.name
        if not os.path.lexists(destination):
            entry.rename(destination)
        elif entry.is_dir() and destination.is_dir():
            _merge_directory(entry, destination)


def _get_parent_paths(names: Collection[str]) -> set[str]:
    return {str(parent) for name in names for parent in PurePosixPath(name).parents}


def _list_entries(root: Path, parents: Collection[str], prefix: str = "") -> list[str]:
    """List paths relative to `root`, descending only into the directories `parents`."""
    names = []
    for entry in _list_in_commit_order(root / prefix):
        name = prefix + entry.name
        is_expanded = name in parents and entry.is_dir()
        names += _list_entries(root, parents, f"{name}/") if is_expanded else [name]
    return names


def _list_in_commit_order(directory: Path) -> list[Path]:
    """List `directory` with JSON files last, since they mark an output as complete."""
    return sorted(directory.iterdir(), key=lambda p: (p.suffix == ".json", p.name))


def _must_keep_directory(directory: Path, stale_paths: Collection[str]) -> bool:
    """Return whether `directory` holds other files, or cannot itself be replaced."""
    return directory.is_dir() and (
        not {*stale_paths, LOCK_FILE_NAME}.issuperset(
            _list_entries(directory, _get_parent_paths(stale_paths))
        )
        or any(
            (directory / name).is_symlink() for name in _get_parent_paths(stale_paths)
        )
        or directory == Path.cwd()
        or os.path.ismount(directory)
        or not os.access(directory.parent, os.W_OK)
    )


def _swap_keeping_lock(staged: Path, directory: Path) -> bool:
    """Exchange `staged` with `directory` and keep its lock; return False on failure."""
    with suppress(OSError):
        shutil.copymode(directory, staged)
        if (directory / LOCK_FILE_NAME).exists():
            (staged / LOCK_FILE_NAME).hardlink_to(directory / LOCK_FILE_NAME)
        if _exchange_atomically(staged, directory):
            return True
    (staged / LOCK_FILE_NAME).unlink(missing_ok=True)
    return False


def _replace_path(staged: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (path.is_dir() and staged.is_dir()):
        staged.replace(path)
        return
    shutil.copymode(path, staged)
    if _exchange_atomically(staged, path):
        return
    # The backup is not hidden, so the user finds it after a kill between the renames.
    backup = path.rename(path.with_name(f"{path.name} (replaced {os.getpid()})"))
    try:
        staged.rename(path)
    except BaseException:
        backup.rename(path)
        raise
    backup.rename(staged)


def _exchange_atomically(first: Path, second: Path) -> bool:
    """Swap two directories with Linux's ``renameat2``; return False if unsupported."""
    if not _CAN_EXCHANGE or not hasattr(libc := ctypes.CDLL(None), "renameat2"):
        return False
    paths = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second))
    return not libc.renameat2(*paths, _RENAME_EXCHANGE)
