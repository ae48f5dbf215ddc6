"""Apply each diff in CONTRIBUTING.md to a copy of the package, and use the result.

The `check_*` functions run in a subprocess that imports that copy.
"""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import napari_mrclust as mr
from napari_mrclust.model.options import ClusterOptions, TissueOptions

GUIDE = Path(__file__).parents[1] / "CONTRIBUTING.md"


def apply_diff(heading, package_directory):
    """Apply the diff under `heading`, and return the paths that it changes."""
    text = GUIDE.read_text(encoding="utf-8")
    diff = re.search(rf"^## {heading}\n.*?^```diff\n(.*?)^```", text, re.S | re.M)[1]
    _, *sections = re.split(r"^--- (.+)\n", diff, flags=re.M)
    for name, hunk in zip(sections[::2], sections[1::2], strict=True):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        path = package_directory / name
        source = path.read_text(encoding="utf-8") if old else ""
        assert source.count(old) == 1, f"{name} must contain {old!r} once"
        path.write_text(source.replace(old, new), encoding="utf-8")
    return set(sections[::2])


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "napari_mrclust", *arguments], check=True)


def run_script(result):
    namespace = {}
    exec(result.script(), namespace)
    return namespace["result"]


def check_option(scan):
    from napari_mrclust.gui.forms import get_form_parameters

    assert "sweeps" in [p.name for p in get_form_parameters(ClusterOptions)]
    assert run_script(mr.cluster(scan, sweeps=3)).model.context.sweeps == 3
    with pytest.raises(mr.InputError, match="sweeps should be"):
        mr.cluster(scan, sweeps=9)

    run_command("run", "kmeans", scan, "-o", "run", "--sweeps", "4")
    assert "sweeps=4" in mr.load_result("run").script()
    run_command("batch", "kmeans", "study", "-o", "batch", "--sweeps", "5")
    assert mr.load_model("batch/subject").context.sweeps == 5
    mr.batch("study", "kmeans", "pooled", pooled=True, sweep=[], sweeps=6)
    assert mr.load_model("pooled").context.sweeps == 6


def check_map(scan):
    result = mr.cluster(scan)
    expected = np.where(result.labels, 1 - result.typicality, 0)
    np.testing.assert_allclose(result.atypicality, expected)
    mr.batch("study", "kmeans", "batch", maps=["atypicality"])
    saved = mr.load("batch/subject/atypicality.nii.gz")["atypicality"]
    np.testing.assert_allclose(saved, expected, atol=1e-4)


def check_edit(scan):
    original = mr.cluster(scan)
    expected = np.array(original.labels)
    assert expected[20].any()
    expected[20] = 0
    reopened = mr.load_result(original.clear_slice(20).save("edited"))
    np.testing.assert_array_equal(reopened.labels, expected)
    np.testing.assert_array_equal(run_script(reopened).labels, expected)
    np.testing.assert_array_equal(reopened.undo().labels, original.labels)


@pytest.mark.parametrize(
    ("heading", "check", "file_count"),
    [
        ("Adding an option", "check_option", 3),
        ("Adding a map", "check_map", 2),
        ("Adding an edit", "check_edit", 2),
    ],
)
def test_example_extends_package(heading, check, file_count, head_files, tmp_path):
    package = shutil.copytree(Path(mr.__file__).parent, tmp_path / "napari_mrclust")
    assert len(apply_diff(heading, package)) == file_count
    (subject_directory := tmp_path / "study" / "subject").mkdir(parents=True)
    scan = shutil.copy(head_files[1], subject_directory)
    subprocess.run(
        [sys.executable, __file__, check, scan],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        check=True,
    )


@pytest.mark.parametrize(
    ("name", "options_type"),
    [("cluster", ClusterOptions), ("segment_tissues", TissueOptions)],
)
def test_keyword_defaults_equal_option_defaults(name, options_type):
    parameters = inspect.signature(getattr(mr, name)).parameters
    defaults = vars(options_type())
    assert {option: parameters[option].default for option in defaults} == defaults


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
