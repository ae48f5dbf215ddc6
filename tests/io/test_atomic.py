import errno
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import napari_mrclust as mr
from napari_mrclust.io import atomic

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and limits")

OLD = {"a.nii": "old", "gone.nii": "old", "result.json": "old", "z.zarr/0": "old"}
NEW = {"a.nii": "new", "extra.nii": "new", "result.json": "new", "z.zarr/0": "new"}
NAMES = {name.split("/")[0] for name in {*OLD, *NEW}}

KILLED_AT_STEP = f"""
import os, signal, sys
from pathlib import Path
from napari_mrclust.io import atomic

folder, steps = Path(sys.argv[1]), int(sys.argv[2])

def count(event, _):
    global steps
    if event in ("os.rename", "os.rmdir", "os.remove", "os.chmod"):
        steps -= 1
        if steps < 0:
            os.kill(os.getpid(), signal.SIGKILL)

with atomic.stage_directory(folder, {NAMES - {"extra.nii"}!r}) as draft:
    (draft / "z.zarr").mkdir()
    for name, text in {NEW!r}.items():
        (draft / name).write_text(text)
    sys.addaudithook(count)
"""

KILLED_WHILE_SAVING = """
import os, signal, sys
import napari_mrclust as mr

def die(stage, done, total):
    if stage.startswith("Writing typicality") and done:
        os.kill(os.getpid(), signal.SIGKILL)

result = mr.cluster(sys.argv[2:], mr.KMeans(n_clusters=5))
with mr.watch(die):
    result.save(sys.argv[1], overwrite=True)
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_visible_files(directory, read=Path.read_text):
    paths = {p.relative_to(directory).as_posix(): p for p in directory.rglob("*")}
    return {n: read(p) for n, p in paths.items() if p.is_file() and n[0] != "."}


def find_staging_paths(directory):
    return list(directory.rglob(".mrclust-*"))


@posix
@pytest.mark.parametrize("unrelated_files", [{}, {"notes.txt": "mine"}])
def test_kill_at_any_step_leaves_one_complete_output(tmp_path, unrelated_files):
    ends = []
    for step in count():
        directory = tmp_path / str(step) / "out"
        write_files(directory, OLD | unrelated_files)
        command = [sys.executable, "-c", KILLED_AT_STEP, directory, str(step)]
        code = subprocess.run(command).returncode
        assert code in (0, -signal.SIGKILL)
        left = read_visible_files(directory)
        assert not {"old", "new"} <= set(left.values())
        if "result.json" in left or (sys.platform == "linux" and not unrelated_files):
            assert left in (OLD | unrelated_files, NEW | unrelated_files)
        atomic.write_text(directory / "later.txt", "later")
        atomic.write_text(directory.parent / "later.txt", "later")
        (directory / "later.txt").unlink()
        ends.append(read_visible_files(directory))
        assert not find_staging_paths(directory.parent)
        if code == 0:
            break
    assert all(end in (OLD | unrelated_files, NEW | unrelated_files) for end in ends)
    assert (ends[0], ends[-1]) == (OLD | unrelated_files, NEW | unrelated_files)


@pytest.mark.parametrize("unrelated_files", [{}, {"notes.txt": "mine"}])
@pytest.mark.parametrize("failing", [0, 1])
def test_ctrl_c_between_renames_restores_the_old_output(
    tmp_path, monkeypatch, unrelated_files, failing
):
    directory, rename, calls = tmp_path / "out", Path.rename, count()
    write_files(directory, OLD | unrelated_files)

    def interrupt_rename(source, target):
        if next(calls) == failing + 2:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(atomic, "_exchange_atomically", lambda *_: False)
    monkeypatch.setattr(Path, "rename", interrupt_rename)
    with (
        pytest.raises(KeyboardInterrupt),
        atomic.stage_directory(directory, NAMES) as staged,
    ):
        write_files(staged, NEW)
    assert read_visible_files(directory) == OLD | unrelated_files
    assert list(tmp_path.iterdir()) == [directory]


def test_directory_is_replaced_without_renameat2(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_exchange_atomically", lambda *_: False)
    write_files(tmp_path / "out", OLD)
    with atomic.stage_directory(tmp_path / "out", NAMES) as staged:
        write_files(staged, NEW)
    assert read_visible_files(tmp_path) == {
        f"out/{name}": text for name, text in NEW.items()
    }


def test_file_added_during_write_is_preserved(tmp_path):
    write_files(tmp_path / "out", OLD)
    with atomic.stage_directory(tmp_path / "out", NAMES) as staged:
        write_files(staged, NEW)
        write_files(tmp_path / "out", {"notes.txt": "mine"})
    assert read_visible_files(tmp_path / "out") == NEW | {"notes.txt": "mine"}


def test_staging_directory_of_running_process_is_preserved(tmp_path):
    other_staging = tmp_path / f"{atomic._STAGING_PREFIX}{os.getppid()}-draft"
    other_staging.mkdir()
    atomic.write_text(tmp_path / "mine.txt", "mine")
    assert find_staging_paths(tmp_path) == [other_staging]


@posix
def test_kill_during_save_preserves_earlier_result(tmp_path, head_files):
    earlier, directory = mr.cluster(head_files), tmp_path / "out"
    before = read_visible_files(earlier.save(directory), Path.read_bytes)
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, directory, *head_files]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert find_staging_paths(tmp_path)
    assert read_visible_files(directory, Path.read_bytes) == before
    np.testing.assert_array_equal(mr.load_result(directory).labels, earlier.labels)
    earlier.save(directory, overwrite=True)
    assert list(tmp_path.iterdir()) == [directory]


@posix
@pytest.mark.parametrize("format", ["nii.gz", "nii", "ome.zarr"])
@pytest.mark.parametrize("free_bytes", [0, 20_000])
def test_full_disk_error_names_directory_and_changes_nothing(
    tmp_path, head, format, free_bytes
):
    import resource

    result = mr.cluster(head.volume)
    before = read_visible_files(
        result.save(tmp_path / "out", format=format), Path.read_bytes
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for directory in (tmp_path / "out", tmp_path / "fresh" / "out"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, limits[1]))
        try:
            with pytest.raises(mr.InputError) as error:
                result.rename(1, "New").save(directory, format=format, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        reason = os.strerror(errno.EFBIG)
        assert (
            str(error.value) == f"'{directory.resolve()}' cannot be written: {reason}."
        )
    assert read_visible_files(tmp_path / "out", Path.read_bytes) == before
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
