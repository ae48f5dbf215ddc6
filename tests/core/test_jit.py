import os
import subprocess
import sys

import pytest

KERNEL_SCRIPT = """
import napari_mrclust as mr
from napari_mrclust.core.jit import jit
from napari_mrclust.engine.tasks import run_tasks

@jit
def double(x):
    return 2 * x

@jit
def quadruple(x):
    return double(double(x))

stages = set()
with mr.watch(lambda stage, *_: stages.add(stage)):
    print(run_tasks(quadruple, [1, 2], "Working"), sorted(stages))
"""
FIRST_RUN_OUTPUT = "[4, 8] ['Compiling (first run only)', 'Working']\n"


def run_kernel_script(directory, **environment_overrides):
    script = directory / "kernels.py"
    if not script.exists():
        script.write_text(KERNEL_SCRIPT)
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    command = [sys.executable, script]
    return subprocess.check_output(
        command, env=environment | environment_overrides, text=True
    )


def test_compilation_is_reported_only_on_first_run(tmp_path):
    assert run_kernel_script(tmp_path) == FIRST_RUN_OUTPUT
    assert run_kernel_script(tmp_path) == "[4, 8] ['Working']\n"


def test_kernels_run_without_writable_cache_directory(tmp_path):
    # A file at the directory's path prevents even root from writing there.
    blocked = tmp_path / "__pycache__"
    blocked.touch()
    cache_variables = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(blocked)
    )
    assert run_kernel_script(tmp_path, **cache_variables) == FIRST_RUN_OUTPUT


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_kernels_run_when_saving_the_cache_fails(tmp_path):
    # Like a full quota, this allows empty files, which is all that numba checks.
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    (tmp_path / "kernels.py").write_text(limit + KERNEL_SCRIPT)
    assert run_kernel_script(tmp_path, PYTHONDONTWRITEBYTECODE="1") == FIRST_RUN_OUTPUT
    assert not list(tmp_path.rglob("*.nb[ic]"))
