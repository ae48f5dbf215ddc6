import subprocess
import sys

import numpy as np
import pytest

import napari_mrclust as mr
from napari_mrclust.cli.main import COMMANDS


def test_run_equals_the_api_and_prints_a_summary(
    mrclust, head_files, head_directory, tmp_path
):
    mask, output_directory = head_directory / "brain.nii.gz", tmp_path / "out"
    options = [
        "--n-clusters",
        4,
        "--fuzziness",
        1.5,
        "--seed",
        3,
        "--block",
        "1,2,2",
        "--slices",
        "15:30",
    ]
    outcome = mrclust(
        "run",
        "fcm",
        *head_files,
        "-o",
        output_directory,
        "--mask",
        mask,
        *options,
        "--subsegment",
        "0.1",
    )
    method = mr.FuzzyCMeans(n_clusters=4, fuzziness=1.5)
    expected = mr.cluster(
        head_files, method, mask=mask, seed=3, block=(1, 2, 2), slices=(15, 30)
    )
    assert outcome.code == 0
    assert np.array_equal(
        mr.load(output_directory / "labels.nii.gz")["labels"], expected.labels
    )
    assert (output_directory / "subsegments.nii.gz").exists()
    assert f"{expected.classes['voxels'][3]:,}" in outcome.out
    assert f"{expected.sicm().ici:.1f}%" in outcome.out


@pytest.mark.parametrize("name", mr.methods())
def test_every_method_runs_with_its_defaults(mrclust, head_files, tmp_path, name):
    assert mrclust("run", name, *head_files, "-o", tmp_path / "out", "-q").code == 0
    assert mr.load_model(tmp_path / "out").method == mr.methods()[name]()


def test_options_override_preset(mrclust, head_files, tmp_path):
    mrclust(
        "run", "odc", *head_files, "-o", tmp_path, "--preset", "paper", "--min-poles", 9
    )
    assert mr.load_model(tmp_path).method == mr.ODC.preset("paper", min_poles=9)


def test_apply_gives_the_same_labels(mrclust, head_files, tmp_path):
    mrclust("run", "kmeans", *head_files, "-o", tmp_path / "a")
    assert (
        mrclust(
            "apply",
            tmp_path / "a" / "model.json",
            *head_files[::-1],
            "-o",
            tmp_path / "b",
        ).code
        == 0
    )
    assert (tmp_path / "a/labels.nii.gz").read_bytes() == (
        tmp_path / "b/labels.nii.gz"
    ).read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["absent.nii"], "'absent.nii' does not exist"),
        (["--n-clusters", 1], "n_clusters should be greater"),
        (["--mask", "absent.nii"], "neither a file"),
        (["--block", "two"], "--block takes numbers"),
        (["--maps", "all"], "no map 'all'"),
        (["--format", "png"], "format should be"),
        (["--channels", "flair"], "no channel 'flair'"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    mrclust, head_files, tmp_path, options, message
):
    outcome = mrclust("run", "kmeans", *head_files, *options, "-o", tmp_path / "out")
    assert outcome.code == 1
    assert message in outcome.err
    assert outcome.err.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command_line", ["run t1.nii -o out", "run -o out fcm t1.nii", "fcm t1.nii"]
)
def test_misplaced_method_prints_usage_example(mrclust, command_line):
    outcome = mrclust(*command_line.split())
    assert outcome.code == 1
    assert "mrclust run fcm INPUT -o DIR" in outcome.err


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(mrclust, name):
    outcome = mrclust(name, "--help")
    assert outcome.code == 0
    assert f"mrclust {name}" in outcome.out


def test_headless_demo_writes_files_and_prints_paths(tmp_path, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    command = [
        sys.executable,
        "-m",
        "napari_mrclust",
        "demo",
        *["-o", "mrclust-demo"] * (sys.platform != "linux"),
    ]
    outcome = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "demo.png" in outcome.stdout
    assert (tmp_path / "mrclust-demo" / "demo.png").stat().st_size > 10_000
    assert len(mr.load_result(tmp_path / "mrclust-demo").classes) == 3
