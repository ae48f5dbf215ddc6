"""Overwrite checks and locks that every writer uses.

An input is never replaced, any other file only with ``overwrite=True``, and a directory
has one writer at a time. `io.atomic` then makes the write atomic.
"""

import errno
import os
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..core.errors import InputError
from ..core.volume import quote_names
from .atomic import (
    LOCK_FILE_NAME,
    clean_up_staging,
    find_pending_commits,
    finish_pending_commits,
    translate_write_errors,
)
from .directories import is_result_map, is_scan, list_image_files
from .formats import ZARR, get_format, is_dicom, iter_dicom_files

_OVERWRITE_HINT = "or use --overwrite (in Python, overwrite=True)"
_NO_FLOCK_ERRNOS = {errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS}


@contextmanager
def lock_output_directory(
    directory: Path,
    names: Collection[str] = (),
    *,
    overwrite: bool = False,
    inputs: Iterable[Path] = (),
) -> Iterator[None]:
    """Lock `directory`, and check that its entries `names` may be written.

    Other processes and threads are refused until the block ends. The lock is
    re-entrant, so a command can acquire it before it starts to compute.
    """
    directory = directory.expanduser()
    if not directory.is_dir() and (directory.exists() or get_format(directory)):
        raise InputError(f"'{directory}' names a file, but the output is a folder.")
    with _hold_lock(directory.resolve() / LOCK_FILE_NAME, directory):
        with translate_write_errors(directory):
            finish_pending_commits(directory)
        clean_up_staging(directory)
        check_output_directory(directory, names, overwrite=overwrite, inputs=inputs)
        yield


def recover_directory(directory: Path) -> None:
    """Commit or roll back a save that was killed; call it before reading `directory`.

    Does nothing if `directory` is missing, read-only or locked by a running save.
    """
    if find_pending_commits(directory):
        with suppress(InputError), lock_output_directory(directory):
            pass


@contextmanager
def lock_output_file(
    path: Path, *, overwrite: bool = False, inputs: Iterable[Path] = ()
) -> Iterator[None]:
    """Lock `path`, but not its directory, and check that it may be written."""
    path = path.expanduser()
    lock_name = f"{LOCK_FILE_NAME}{zlib.crc32(os.fsencode(path.name)):08x}"
    with _hold_lock(path.parent.resolve() / lock_name, path):
        check_output_file(path, overwrite=overwrite, inputs=inputs)
        yield


def check_output_file(
    path: Path, *, overwrite: bool = False, inputs: Iterable[Path] = ()
) -> None:
    """Raise if `path` is a directory or an input, or exists without `overwrite`."""
    path = path.expanduser()
    if path.is_dir() and get_format(path) is not ZARR:
        raise InputError(f"'{path}' is a folder; give a file name.")
    check_inputs_not_replaced([path], inputs)
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"'{path}' exists; choose another name, {_OVERWRITE_HINT}.")


def check_output_directory(
    directory: Path,
    names: Collection[str],
    *,
    overwrite: bool = False,
    inputs: Iterable[Path] = (),
) -> None:
    """Raise if one of `names` in `directory` is an input or needs `overwrite`."""
    existing = [name for name in names if os.path.lexists(directory / name)]
    if existing and not overwrite:
        raise InputError(
            f"'{directory}' already holds {quote_names(existing[:3])}; "
            f"choose another folder, {_OVERWRITE_HINT}."
        )
    check_inputs_not_replaced([directory / name for name in existing], inputs)


def check_inputs_not_replaced(targets: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise if any of `targets` is part of `inputs`, under any name or link."""
    targets = [target for target in targets if target.exists()]
    for input_path in dict.fromkeys(inputs) if targets else ():
        source = Path(input_path).expanduser()
        for target in targets if source.exists() else ():
            if _is_part_of_input(target, source):
                raise InputError(
                    f"'{target}' is an input of this run, and is never replaced; "
                    "choose another name or folder."
                )


def _is_part_of_input(target: Path, source: Path) -> bool:
    """Return whether replacing `target` would change what is read from `source`."""
    if _is_within(source.resolve(), target) or _is_within(source.absolute(), target):
        return True
    image_format, parent = get_format(source), target.absolute().parent
    if not source.is_dir():  # the other file of a pair, or of a DICOM series
        if not parent.samefile(source.absolute().parent):
            return False
        suffixes = (
            (*image_format.companions, ".raw", ".raw.gz", ".zraw")
            if image_format
            else ()
        )
        companion_names = [
            f"{image_format.get_stem(source)}{s}".lower()
            for s in suffixes
            if image_format
        ]
        return target.name.lower() in companion_names or (
            is_dicom(source) and is_dicom(target)
        )
    if not _is_within(parent.resolve(), source):
        return False
    # A result may be saved in the directory of its scans, or in a subdirectory.
    if is_result_map(target) and _has_scans(source):
        return False
    is_image = get_format(target) is not None and parent.samefile(source)
    return (
        image_format is ZARR
        or is_image
        or is_dicom(target)
        or any(iter_dicom_files(target))
    )


def _has_scans(directory: Path) -> bool:
    """Return whether `directory` holds scans; if not, its masks load as channels."""
    return any(map(is_scan, list_image_files(directory))) or any(
        iter_dicom_files(directory)
    )


def _is_within(path: Path, directory: Path) -> bool:
    return any(ancestor.samefile(directory) for ancestor in (path, *path.parents))


@contextmanager
def _hold_lock(lock_path: Path, output_path: Path) -> Iterator[None]:
    """Hold a lock that the operating system releases when the process ends.

    `lock_path` is in the output directory, the only path that two containers must
    share.
    """
    from filelock import FileLock, SoftFileLock, Timeout

    with ExitStack() as cleanup:
        with translate_write_errors(output_path.resolve()):
            for directory in reversed([p for p in lock_path.parents if not p.exists()]):
                directory.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, directory)
            lock = FileLock(
                lock_path, blocking=False, is_singleton=True, fallback_to_soft=False
            )
            message = (
                f"Another run is writing '{output_path}'; wait for it to end, or "
                "choose another output path."
            )
            try:
                cleanup.enter_context(lock)
            except Timeout:
                raise InputError(message) from None
            except OSError as error:
                if error.errno not in _NO_FLOCK_ERRNOS:
                    raise
                # Without flock, as on some NFS and Lustre mounts, a PID file is the
                # lock. filelock reclaims it from a dead process on the same host.
                lock_path.unlink(missing_ok=True)
                pid_file = lock_path.with_name(f"{lock_path.name}.pid")
                try:
                    cleanup.enter_context(
                        SoftFileLock(pid_file, blocking=False, is_singleton=True)
                    )
                except Timeout:
                    raise InputError(
                        f"{message} If it was killed on another host, delete "
                        f"'{pid_file}'."
                    ) from None
        try:
            yield
        finally:
            if lock.lock_counter == 1:
                # Unlink before releasing, so no process locks a file that then
                # vanishes.
                with suppress(OSError):  # Windows refuses; there filelock removes it
                    lock_path.unlink()


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
