"""What the benchmarks share: timing, a warm cluster, scratch space and one way to report."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from cascade_dask.executor.allocator import ALLOCATOR

WORKERS = 2
COMMAND = str(Path(sys.executable).with_name("cascade-dask"))
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def share_allocator():
    """Give this process, and all that it starts, the allocator settings of our workers, so that peers have them too.

    glibc reads them only as a process starts, so this one starts again. Dask's nannies leave them as they are.
    """
    if not ALLOCATOR.items() <= os.environ.items():
        sys.stdout.flush()
        os.execve(sys.executable, sys.orig_argv, os.environ | ALLOCATOR)


def timed(action):
    """The seconds that `action()` takes, and its result."""
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def median_time(action, repeats=3):
    return sorted(timed(action)[0] for _ in range(repeats))[repeats // 2]


def report(measure, figure, target=None, met=None):
    verdict = "" if target is None else f"  [target: {target}: {'met' if met else 'MISSED'}]"
    print(f"{measure}: {figure}{verdict}", flush=True)


def results():
    """The folder for figures and plots: CASCADE_DASK_RESULTS, where those of earlier runs are kept, or a new one."""
    if not os.environ.get("CASCADE_DASK_RESULTS"):
        os.environ["CASCADE_DASK_RESULTS"] = tempfile.mkdtemp(prefix="cascade-dask-results-")
    (folder := Path(os.environ["CASCADE_DASK_RESULTS"])).mkdir(parents=True, exist_ok=True)
    return folder


def figures():
    file = results() / "figures.json"
    return json.loads(file.read_text()) if file.exists() else {}


def keep(plot, row, values):
    """Note a row of a plot."""
    kept = figures()
    kept.setdefault(plot, {})[row] = values
    (results() / "figures.json").write_text(json.dumps(kept, indent=1))


def speed_up(row, ratio, target):
    keep("speed-ups", row, [float(ratio), target])


def command(*args):
    return subprocess.run([COMMAND, *map(str, args)], capture_output=True, text=True, check=True).stdout


def peak_memory(*args):
    """Run a command. Gives its seconds, and the peak resident bytes of the driver and of it with its workers."""
    started, driver, total = time.perf_counter(), 0, 0
    process = psutil.Popen([COMMAND, *map(str, args)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            sizes = [member.memory_info().rss for member in (process, *process.children())]
            driver, total = max(driver, sizes[0]), max(total, sum(sizes))
        time.sleep(0.03)
    if process.returncode:
        raise RuntimeError(f"cascade-dask {args[0]} exited with {process.returncode}")
    return time.perf_counter() - started, driver, total


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="cascade-dask-bench-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def warm_client(threads=1):
    """A stock local Dask cluster, for us and the peers alike."""
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0, "silence_logs": 50}
    with Client(n_workers=WORKERS, threads_per_worker=threads, **options) as client:
        yield client


def real_data():
    """The folder of real data, or None with a line that says why."""
    if not os.environ.get("CASCADE_DASK_DATA"):
        print("skipped: CASCADE_DASK_DATA is not set")
        return None
    return Path(os.environ["CASCADE_DASK_DATA"], "data")


THRESHOLD_RECIPE = """
[[stage]]
level = 2
threshold = 330
detector = { kind = "intensity" }

[[stage]]
threshold = 400
min_size = 50
detector = { kind = "intensity" }
"""
