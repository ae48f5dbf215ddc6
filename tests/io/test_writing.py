"""Writers protect inputs, require `overwrite`, and lock their directory."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import napari_mrclust as mr
from napari_mrclust.io import atomic
from napari_mrclust.io.writing import (
    check_inputs_not_replaced,
    lock_output_directory,
    lock_output_file,
)

HOLD_LOCK_SCRIPT = """
import sys
from pathlib import Path
from napari_mrclust.io.writing import lock_output_directory

with lock_output_directory(Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def scans(head_directory, tmp_path):
    directory = tmp_path / "scans"
    directory.mkdir()
    for name in ("t1", "t2"):
        shutil.copy(head_directory / f"{name}.nii.gz", directory)
    return directory


def read_files(directory):
    return {p: p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def is_unlocked(directory):
    def acquire_lock():
        with lock_output_directory(directory):
            return True

    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(acquire_lock).exception()
    assert error is None or "Another run is writing" in str(error)
    return error is None


WRITERS = {
    "page.html": lambda v, p, **o: mr.cluster(v).report(p, **o),
    "colours.txt": lambda v, p, **o: mr.cluster(v).color_table(p, **o),
    "slices.codebook": lambda v, p, **o: mr.Codebook.from_slices(v).save(p, **o),
    "labels.txt": lambda v, p, **o: mr.cluster(v).save(p.parent, **o),
    "sweep.csv": lambda v, p, **o: mr.sweep(v, counts=[2]).save(p.parent, **o),
    "pairs.csv": lambda v, p, **o: mr.compare(v, ["kmeans", "fcm"]).save(p.parent, **o),
}


@pytest.mark.parametrize("name", WRITERS)
def test_writers_require_overwrite_and_protect_inputs(name, scans, tmp_path):
    write, path = WRITERS[name], tmp_path / "out" / name
    volume = mr.load(scans / "t1.nii.gz")
    path.parent.mkdir()
    path.write_text("mine")
    with pytest.raises(mr.InputError, match="overwrite=True"):
        write(volume, path)
    assert read_files(path.parent) == {path: b"mine"}
    write(volume, path, overwrite=True)
    assert path.read_bytes() != b"mine"
    assert not list(tmp_path.rglob(".mrclust*"))

    path.unlink()
    path.hardlink_to(scans / "t1.nii.gz")
    before = read_files(tmp_path)
    with pytest.raises(mr.InputError, match="is an input"):
        write(volume, path, overwrite=True)
    assert read_files(tmp_path) == before


def test_files_of_loaded_directory_are_inputs(scans):
    result = mr.cluster(scans)
    with pytest.raises(mr.InputError, match="is an input"):
        result.color_table(scans / "t1.nii.gz", overwrite=True)
    for _ in range(2):
        result.save(scans / "out", overwrite=True)
        result.color_table(scans / "colours.txt", overwrite=True)


def test_an_applied_model_is_an_input(scans, tmp_path):
    out = mr.cluster(scans).save(tmp_path / "out")
    with pytest.raises(mr.InputError, match=r"model\.json' is an input"):
        mr.apply(out, scans).save(out, overwrite=True)


@pytest.mark.parametrize(
    ("source", "target", "is_protected"),
    [
        ("a.hdr", "a.img", True),
        ("a.mhd", "a.raw", True),
        ("a.hdr", "b.img", False),
        ("a.nii", "a.nii.gz", False),
        ("1.dcm", "2.dcm", True),
        ("series", "series/deep/1.dcm", True),
        ("a.zarr", "a.zarr/0/zarr.json", True),
        ("drawings/a.nii", "drawings", True),
    ],
)
def test_companion_files_of_input_are_protected(tmp_path, source, target, is_protected):
    for name in sorted([source, target], key=len, reverse=True):
        if not (tmp_path / name).exists():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
    if is_protected:
        with pytest.raises(mr.InputError, match="is an input"):
            check_inputs_not_replaced([tmp_path / target], [tmp_path / source])
    else:
        assert (
            check_inputs_not_replaced([tmp_path / target], [tmp_path / source]) is None
        )


def test_second_command_is_refused_and_kill_releases_lock(scans, tmp_path, mrclust):
    out, pipe = tmp_path / "out", subprocess.PIPE
    command = ("run", "kmeans", scans, "-o", out, "--overwrite")
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_LOCK_SCRIPT, out], stdin=pipe, stdout=pipe
    ) as first:
        first.stdout.readline()
        refused = mrclust(*command)
        first.kill()
    assert refused.code
    assert "Another run is writing" in refused.err
    assert mrclust(*command).code == 0
    assert not list(tmp_path.rglob(".mrclust*"))


@pytest.mark.parametrize("can_swap", [True, False])
def test_lock_persists_after_nested_save(scans, tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(atomic, "_exchange_atomically", lambda *_: False)
    with lock_output_directory(tmp_path / "out"):
        mr.cluster(scans).save(tmp_path / "out")
        assert not is_unlocked(tmp_path / "out")
    assert is_unlocked(tmp_path / "out")


def test_different_files_are_written_concurrently(tmp_path):
    def write_locked(name):
        with lock_output_file(tmp_path / name):
            atomic.write_text(tmp_path / name, name)

    with lock_output_file(tmp_path / "a.txt"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(write_locked, "b.txt").exception() is None
        assert "Another run" in str(pool.submit(write_locked, "a.txt").exception())
    assert list(tmp_path.iterdir()) == [tmp_path / "b.txt"]


def test_refused_run_leaves_no_directory(tmp_path, mrclust):
    assert mrclust("run", "kmeans", Path("none.nii"), "-o", tmp_path / "a" / "b").code
    assert not list(tmp_path.iterdir())
