"""Saving never discards another writer's changes or the user's own files."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import napari_mrclust as mr
from napari_mrclust.io import atomic
from napari_mrclust.io.writing import lock_output_directory
from napari_mrclust.results.storage.revisions import SaveConflictError
from napari_mrclust.viewer.reader import get_reader

SAVED = Path(__file__).parents[1] / "saved"
USER_FILES = ["drawings/mine.nii.gz", "drawings/a/b.txt", "priors/c.txt", "d/e.txt"]


@pytest.fixture
def directory(tmp_path):
    """A result with drawings, as a release saved it."""
    ignore = shutil.ignore_patterns("models")
    return shutil.copytree(SAVED / "format-1", tmp_path / "s", ignore=ignore) / "result"


def read_files(directory):
    paths = {p.relative_to(directory).as_posix(): p for p in directory.rglob("*")}
    return {n: p.read_bytes() for n, p in paths.items() if p.is_file() and n[0] != "."}


def add_user_files(directory, names=USER_FILES):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)
    return {name: name.encode() for name in names}


def edit_labels_externally(directory):
    image = nib.load(directory / "labels.nii.gz")
    labels = np.asarray(image.dataobj).copy()
    labels[labels == 1] = 3
    nib.save(nib.Nifti1Image(labels, image.affine), directory / "labels.nii.gz")


def save_from_second_handle(directory):
    mr.load_result(directory).mark(3, "flagged").save(directory, overwrite=True)


def recreate_directory(directory):
    shutil.rmtree(directory)
    mr.cluster(directory.with_name("t1.nii.gz")).save(directory)


@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize(
    "modify", [edit_labels_externally, save_from_second_handle, recreate_directory]
)
def test_save_over_changed_directory_is_refused(directory, modify, is_resaved):
    result = mr.load_result(directory)
    if is_resaved:
        result.save(directory, overwrite=True)
    modify(directory)
    expected, result = read_files(directory), result.rename(1, "Mine")
    with pytest.raises(SaveConflictError, match=r"result' was changed by another"):
        result.save(directory, overwrite=True)
    copy = result.save(directory.with_name("copy"))
    assert mr.load_result(copy).model.classes[0].name == "Mine"
    with pytest.raises(SaveConflictError):
        result.save(directory, overwrite=True)
    assert read_files(directory) == expected
    mr.load_result(directory).save(directory, overwrite=True)


def test_conflict_is_detected_after_directory_moved(directory):
    result = mr.load_result(directory)
    moved = directory.rename(directory.with_name("moved"))
    save_from_second_handle(moved)
    with pytest.raises(SaveConflictError):
        result.save(moved, overwrite=True)


def test_edit_during_save_is_kept(directory):
    result, snapshots = mr.load_result(directory), []

    def edit_once(*_):
        if not snapshots:
            edit_labels_externally(directory)
            snapshots.append(read_files(directory))

    with pytest.raises(SaveConflictError), mr.watch(edit_once):
        result.save(directory, overwrite=True)
    assert [read_files(directory)] == snapshots


def test_repeated_saves_and_new_timestamps_do_not_conflict(directory):
    result, copy = mr.load_result(directory), directory.with_name("copy")
    for name in ("A", "B"):
        os.utime(directory / "labels.nii.gz", (0, 0))
        mr.load_result(directory).rename(1, name).save(copy, overwrite=True)
        result.rename(1, name).save(directory, overwrite=True)
        assert mr.load_result(directory).model.classes[0].name == name


@pytest.mark.parametrize(
    "name", ["format-1/result", "format-1-histories/applied", "format-2/tissues"]
)
def test_only_files_of_earlier_result_are_removed(head, tmp_path, name):
    directory = shutil.copytree(SAVED / name, tmp_path / "out")
    expected = add_user_files(directory)
    mr.load_result(directory).save(directory, overwrite=True)
    mr.cluster(head.volume).save(directory, overwrite=True)
    assert {
        n: data for n, data in read_files(directory).items() if "/" in n
    } == expected


def test_user_files_in_zarr_store_are_kept(head, tmp_path):
    result = mr.cluster(head.volume)
    directory = result.save(tmp_path / "out", format="ome.zarr")
    expected = add_user_files(directory, ["labels.ome.zarr/notes.txt"])
    result.merge([1, 2]).save(directory, overwrite=True)
    assert expected.items() <= read_files(directory).items()
    assert mr.load_result(directory).history == result.merge([1, 2]).history


@pytest.mark.parametrize("open_directory", [mr.load_result, mr.load_model, get_reader])
def test_kill_at_any_rename_is_recovered_on_another_host(
    directory, tmp_path, monkeypatch, open_directory
):
    user_files = add_user_files(directory)
    old, snapshots, rename = read_files(directory), [], Path.rename
    indices = count()

    def copy_and_rename(source, target):
        snapshots.append(shutil.copytree(directory, tmp_path / str(next(indices))))
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "_STAGING_PREFIX", ".mrclust-otherhost-")
        patch.setattr(Path, "rename", copy_and_rename)
        mr.load_result(directory).undo().save(directory, overwrite=True)
    new, states = read_files(directory), []
    assert user_files.items() <= new.items()
    for snapshot in snapshots:
        assert open_directory(snapshot) is not None
        states.append([old, new].index(read_files(snapshot)))
    assert states == sorted(states)
    assert set(states) == {0, 1}


def test_measured_images_are_found_after_study_moved(directory, tmp_path):
    image = shutil.copy(directory.with_name("t2.nii.gz"), tmp_path / "s" / "adc.nii.gz")
    result = mr.cluster(directory.with_name("t1.nii.gz"))
    result.save(directory, measure=image, overwrite=True)
    moved = directory.parent.rename(tmp_path / "moved") / "result"
    mr.load_result(moved).merge([1, 2]).save(moved, overwrite=True)
    assert "mean adc" in (moved / "measures.csv").read_text("utf-8")


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_save_without_flock_is_exclusive(head, tmp_path, monkeypatch, error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_error)
    result, directory = mr.cluster(head.volume), tmp_path / "out"
    with lock_output_directory(directory), ThreadPoolExecutor(1) as pool:
        result.save(directory)
        error = pool.submit(result.save, directory, overwrite=True).exception()
    assert "Another run is writing" in str(error)
    result.color_table(tmp_path / "colors.txt")
    assert not list(tmp_path.rglob(".*"))
    # The PID file of a process that was killed is reclaimed.
    code = (
        "import filelock, os, sys\nwith filelock.SoftFileLock(sys.argv[1]): os._exit(0)"
    )
    pid_file = directory / f"{atomic.LOCK_FILE_NAME}.pid"
    subprocess.run([sys.executable, "-c", code, pid_file], check=True)
    result.save(directory, overwrite=True)
    assert not list(tmp_path.rglob(".*"))
    assert np.array_equal(mr.load_result(directory).labels, result.labels)


def test_save_without_exchange_avoids_links_and_private_acl(
    head, tmp_path, monkeypatch
):
    """Windows cannot unlink a link to a held lock, and mode 0o700 is inherited."""
    modes, mkdir = set(), os.mkdir

    def record_mode(path, mode=0o777):
        modes.add(mode)
        mkdir(path, mode)

    result = mr.cluster(head.volume)
    result.save(tmp_path / "out")
    monkeypatch.setattr(atomic, "_CAN_EXCHANGE", False)
    monkeypatch.setattr(Path, "hardlink_to", None)
    monkeypatch.setattr(os, "mkdir", record_mode)
    result.save(tmp_path / "out", overwrite=True)
    assert modes == {0o777}
