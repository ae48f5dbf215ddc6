"""The command's handling of pipes, signals and shell paths."""

import io
import signal
import subprocess
import sys

import pytest
from image_files import make_affine, make_unique_values, save_dicom

import napari_mrclust as mr
from napari_mrclust.cli.console import print_message, print_table
from napari_mrclust.results.storage import saving


def test_ctrl_c_leaves_no_output_and_no_traceback(
    mrclust, head_files, tmp_path, monkeypatch, request
):
    # A process that was started in the background ignores the signal.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    monkeypatch.setattr(
        saving, "write_document", lambda *_: signal.raise_signal(signal.SIGINT)
    )
    outcome = mrclust("run", "kmeans", *head_files, "-o", tmp_path / "out")
    assert outcome.code == 130
    assert not list(tmp_path.iterdir())


def test_result_is_saved_despite_closed_stdout(head_files, tmp_path):
    command = [sys.executable, "-m", "napari_mrclust", "run", "kmeans", *head_files]
    with subprocess.Popen(
        [*command, "-o", tmp_path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert len(mr.load_result(tmp_path).centers) == 3


def test_unencodable_characters_are_replaced(monkeypatch):
    out = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", out)
    print_message("Tête")
    print_table({"Tête": ["1 ± 2"]}, "Tête")
    assert out.buffer.getvalue().count(b"T?te") == 3


def test_os_error_prints_single_line_message(mrclust, tmp_path):
    outcome = mrclust("run", "kmeans", "x" * 300 + ".nii", "-o", tmp_path / "out")
    assert outcome.code == 1
    assert outcome.err.startswith("Error: ")


@pytest.mark.parametrize(
    "command", [("run", "kmeans"), ("compare", "--methods=kmeans")], ids=str
)
def test_unexpanded_tilde_in_output_is_expanded(
    mrclust, head_files, tmp_path, monkeypatch, command
):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert mrclust(*command, *head_files, "--output=~/out").code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    repeated = mrclust(*command, "missing.nii", "--output=~/out")
    assert "already holds" in repeated.err


def test_script_of_applied_result_loads_its_model(mrclust, head_files, tmp_path):
    model = mr.cluster(head_files).save(tmp_path / "fitted")
    mrclust("apply", model, *head_files, "-o", tmp_path / "out")
    namespace = {}
    exec(mr.load_result(tmp_path / "out").script(), namespace)
    assert namespace["result"].model.channels == ("pd", "t1", "t2")


def test_loading_a_model_imports_no_image_library(head, tmp_path):
    result_directory = mr.cluster(head.volume).save(tmp_path / "out")
    code = (
        "import sys, napari_mrclust as mr; mr.load_model(sys.argv[1]); "
        "print(sorted({'scipy', 'skimage'} & set(sys.modules)))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code, result_directory], text=True
    )
    assert printed.strip() == "[]"


def test_a_process_reads_dicom_by_a_relative_path(tmp_path):
    save_dicom(tmp_path / "series", make_unique_values(), make_affine())
    command = [sys.executable, "-m", "napari_mrclust", "run", "kmeans", "series"]
    subprocess.run([*command, "-o", "out", "--quiet"], check=True, cwd=tmp_path)
    assert mr.load_result(tmp_path / "out").labels.size == make_unique_values().size
