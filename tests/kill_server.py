"""Run an operation in a child process that receives SIGKILL before a given rename.

The server imports the package and loads its kernels once, then forks for each request.
"""

import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import contextmanager
from itertools import count

import dask

import napari_mrclust as mr


def run_batch(root):
    return mr.batch(
        f"{root}/scans",
        mr.KMeans(n_clusters=2),
        f"{root}/out",
        mask="none",
        pooled=True,
        adapt=False,
        sweep=[2],
        jobs=1,
    )


def save_edit(root, name, voxel, label):
    cohort = mr.Cohort(f"{root}/out")
    cohort.save(name, cohort.load(name).paint([voxel], label))


@contextmanager
def start_server(warm_up_root):
    """Yield `run_until_rename`. `warm_up_root` is a study with a subject "p0"."""
    command = [sys.executable, __file__, str(warm_up_root)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:

        def run_until_rename(rename_index, operation, *arguments):
            """Return True if killed, or False if `operation` has fewer renames."""
            request = json.dumps([rename_index, operation.__name__, arguments])
            print(request, file=server.stdin, flush=True)
            exit_code = int(server.stdout.readline())
            assert exit_code in (0, -signal.SIGKILL), f"{request} gave {exit_code}"
            return exit_code != 0

        yield run_until_rename


def install_kill_hook(rename_index):
    rename_counter = count()

    def kill_before_rename(event, arguments):
        # Directories are exchanged through ctypes, which raises no os.rename event.
        is_exchange = event == "ctypes.dlsym" and arguments[1] == "renameat2"
        if (event == "os.rename" or is_exchange) and next(
            rename_counter
        ) == rename_index:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_before_rename)


def serve_requests(warm_up_root):
    dask.config.set(scheduler="synchronous")  # a thread pool would not survive a fork
    run_batch(warm_up_root)
    save_edit(warm_up_root, "p0", (0, 0, 0), 3)
    for line in sys.stdin:
        rename_index, operation_name, arguments = json.loads(line)
        if (child_pid := os.fork()) == 0:
            signal.alarm(120)  # a deadlock fails the test instead of blocking it
            install_kill_hook(rename_index)
            try:
                globals()[operation_name](*arguments)
            except Exception:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), flush=True)


if __name__ == "__main__":
    serve_requests(sys.argv[1])
