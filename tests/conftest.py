import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import save_nifti
from hypothesis import settings

import napari_mrclust as mr
from napari_mrclust.cli.main import main

# The layer that kills the process if a kernel ever uses numba's own threads.
os.environ["NUMBA_THREADING_LAYER"] = "workqueue"

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def head():
    """A small phantom in memory: .volume (PD, T1, T2), .flair, .truth and .brain."""
    phantom = mr.make_phantom((40, 48, 40))
    arrays = {name: np.asarray(a) for name, a in phantom.volume.channels.items()}
    return SimpleNamespace(
        flair=arrays.pop("FLAIR"),
        volume=replace(phantom.volume, channels=arrays),
        truth=np.asarray(phantom.labels),
        brain=np.asarray(phantom.brain),
    )


@pytest.fixture(scope="session")
def head_directory(head, tmp_path_factory):
    """`head` as pd, t1, t2, flair, brain and truth .nii.gz files. Do not change it."""
    directory = tmp_path_factory.mktemp("head")
    arrays = {name.lower(): array for name, array in head.volume.channels.items()}
    arrays |= {
        "flair": head.flair,
        "brain": head.brain.astype(np.uint8),
        "truth": head.truth,
    }
    for name, array in arrays.items():
        save_nifti(directory / f"{name}.nii.gz", array.T, head.volume.grid.affine)
    return directory


@pytest.fixture(scope="session")
def head_files(head_directory):
    """The paths of the PD, T1 and T2 files."""
    return [head_directory / f"{name}.nii.gz" for name in ("pd", "t1", "t2")]


@pytest.fixture(scope="session")
def plugins():
    """Make napari know the installed plugins, which only a window does by itself."""
    from npe2 import PluginManager

    PluginManager.instance().discover()


@pytest.fixture
def mrclust(capsys):
    """Run the command in this process; returns .code, .out and .err."""

    def run_command(*args):
        with pytest.raises(SystemExit) as exit_info:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit_info.value.code, out=out, err=err)

    return run_command


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="real scans, as in docs/benchmarks.md")


@pytest.fixture
def data_directory(request):
    return request.config.getoption("--data") or pytest.skip("needs --data=DIRECTORY")
