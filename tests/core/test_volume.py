import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import zarr

import napari_mrclust as mr

CUBE = np.random.default_rng(0).random((6, 7, 8))


@pytest.mark.parametrize(
    ("arrays", "channels", "shape"),
    [
        (CUBE, 1, (6, 7, 8)),
        (CUBE[0], 1, (1, 7, 8)),
        (np.stack([CUBE] * 3), 3, (6, 7, 8)),
        (da.from_array(np.stack([CUBE] * 2), 3), 2, (6, 7, 8)),
        ([CUBE, zarr.array(CUBE)], 2, (6, 7, 8)),
        (np.zeros((7, 8, 4), np.uint8), 3, (1, 7, 8)),
    ],
)
def test_arrays_of_every_layout_become_channels(arrays, channels, shape):
    volume = mr.Volume.from_arrays(arrays)
    assert (len(volume.names), volume.shape) == (channels, shape)


def test_spacing_determines_volume_in_ml():
    volume = mr.Volume.from_arrays({"a": CUBE}, spacing=(3, 1, 0.5))
    assert mr.cluster(volume, mask="none").classes["mL"].sum() == pytest.approx(
        CUBE.size * 0.0015
    )


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"a": CUBE, "b": CUBE[1:]}, {}, "'b' has shape"),
        ({"a": CUBE.astype(complex)}, {}, "not real numbers"),
        ({"a": CUBE[0, 0]}, {}, "1 axes"),
        ({}, {}, "at least one channel"),
        (np.zeros((300, 2, 2, 2)), {}, "300 channels"),
        (CUBE, {"spacing": (1, 0, 1)}, "spacing"),
    ],
)
def test_invalid_arrays_raise_input_error(arrays, options, message):
    with pytest.raises(mr.InputError, match=message):
        mr.Volume.from_arrays(arrays, **options)


def test_masked_array_voxels_get_label_zero():
    labels = mr.cluster(np.ma.masked_greater(CUBE, 0.9), mask="none").labels
    assert np.array_equal(np.asarray(labels) == 0, CUBE > 0.9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fuzziness": 1}, "fuzziness should be greater than 1"),
        ({"n_clusters": 256}, "n_clusters should be less than or equal to 255"),
        ({"tol": float("nan")}, "tol should be"),
        ({"k": 3}, "has no parameter 'k'"),
    ],
)
def test_invalid_parameters_raise_single_line_error(options, message):
    with pytest.raises(mr.InputError, match=message) as error:
        mr.FuzzyCMeans(**options)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "code",
    [
        "import napari_mrclust",
        "from napari_mrclust.cli.main import main; main(['--help'])",
    ],
)
def test_import_and_help_do_not_load_large_dependencies(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    process = subprocess.run(
        [sys.executable, "-c", f"{report}; {code}"],
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = set(process.stdout.split())
    assert "napari_mrclust" in loaded
    assert not loaded & {"napari", "dask", "numba", "qtpy", "numpy"}
