"""A run leaves the user's process, scheduler and workers as it found them, and says what it does only if asked."""

import json
import logging
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from helpers import blobs, cli, pyramid, serve, write_ome

import cascade_dask as cd
from cascade_dask.engine.shipping import workload_of
from cascade_dask.errors import ClusterError
from cascade_dask.executor.base import Packing
from cascade_dask.executor.launch import open_executor
from cascade_dask.executor.options import ExecutorOptions, Workload

# In a process of its own, since this one has a Dask cluster already. The first run to start is the first to end.
OVERLAPPING_RUNS = """
import copy, json, logging, os, pathlib, sys, threading, time
import dask, distributed, numpy as np
import cascade_dask as cd

def snapshot():
    loggers = {
        name: (logger.level, logger.propagate, [(type(handler).__name__, handler.level) for handler in logger.handlers])
        for name, logger in [("", logging.root), *list(logging.root.manager.loggerDict.items())]
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers)
    }
    config = copy.deepcopy(dask.config.config)
    return {"config": config, "loggers": loggers, "environment": dict(os.environ), "path": list(sys.path)}

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def held(block, name):
    if block.shape == (9, 9):
        pathlib.Path(f"{name} runs").touch()
        wait_for(f"{name} may end")
    return block

def run(name, **options):
    stage = cd.Stage(cd.detectors.Function(held, {"name": name}), 0, 0.25, halo=0, align=1)
    cd.run(cd.Cascade([stage]), np.eye(9), name, progress=False, **options)

pathlib.Path("imports may end").touch()
run("imports", workers=0)
found = {"before": snapshot()}
threads = {name: threading.Thread(target=run, args=(name,), kwargs={"workers": 1}) for name in "ab"}
for name, thread in threads.items():
    thread.start()
    wait_for(f"{name} runs")
found["during"] = snapshot()
found["threads during"] = [thread.name for thread in threading.enumerate()]
logging.getLogger("distributed.scheduler").warning("of the user's own scheduler")
for name, thread in threads.items():
    pathlib.Path(f"{name} may end").touch()
    thread.join()
found["after"] = snapshot()
found["threads after"] = [thread.name for thread in threading.enumerate()]
found["filters"] = [len(handler.filters) for handler in logging.getLogger("distributed").handlers]
print(json.dumps(found))
"""


def test_overlapping_runs_change_no_setting_and_silence_only_their_own_schedulers(tmp_path):
    done = subprocess.run([sys.executable, "-c", OVERLAPPING_RUNS], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["before"] == found["during"] == found["after"]
    assert not any(name.startswith("cascade_dask") for name in found["after"]["loggers"])
    assert found["filters"] == [0]
    assert [line.split(" - ")[-1] for line in done.stderr.splitlines()] == ["of the user's own scheduler"]
    assert "Profile" not in found["threads during"]
    # Dask has one idle thread for all its schedulers, from their first use until the process ends.
    assert set(found["threads after"]) <= {"MainThread", "Dask-Offload_0"}
    assert [cd.open_result(tmp_path / name).count for name in "ab"] == [1, 1]


def test_our_scheduler_starts_no_profiler_on_a_python_where_dask_would(monkeypatch):
    import dask
    import distributed.core
    from distributed import SpecCluster

    from cascade_dask.executor.scheduler import InProcessScheduler

    class LaterPython:
        version_info = type("Version", (), {"minor": 12})
        path = sys.path

    started = []
    monkeypatch.setattr(distributed.core, "sys", LaterPython)
    monkeypatch.setattr(distributed.core.profile, "watch", lambda **_: started.append(True))
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.worker.profile.enabled": True}),
        SpecCluster(scheduler={"cls": InProcessScheduler, "options": options}),
    ):
        assert not started


def plugins(client):
    holders = [client.cluster.scheduler.worker_plugins, *(worker.plugins for worker in client.cluster.workers.values())]
    return [name for holder in holders for name in holder if name.startswith("cascade")]


def test_a_value_that_a_worker_refuses_is_not_left_on_the_scheduler(client, monkeypatch):
    def refuse(self, worker):
        raise ValueError("no room")

    monkeypatch.setattr("cascade_dask.executor.on_worker.BroadcastPlugin.setup", refuse)
    value = Workload(1)
    with (
        open_executor(ExecutorOptions(client), value) as executor,
        pytest.raises(ClusterError, match="no room"),
        executor.broadcast(value, Packing()),
    ):
        executor.call(repr, value)
    assert not plugins(client)


def test_a_worker_that_dies_is_logged(run, tmp_path, caplog):
    def crash_once(block):
        import os

        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(3)
        return block

    with caplog.at_level(logging.INFO, "cascade_dask"):
        assert run([cd.Stage(crash_once, halo=0, align=1)], np.eye(9), workers=1).count == 1
    events = [record.getMessage() for record in caplog.records if record.name == "cascade_dask.executor.local"]
    assert [event.split()[0] for event in events] == ["started", "the", "started"]
    assert events[1].endswith("ended with status 3, and is replaced")


def test_verbose_shows_our_log_and_dasks_without_credentials(tmp_path):
    write_ome(tmp_path / "a.zarr", pyramid(blobs((32, 32)), [2]))
    (tmp_path / "recipe.toml").write_text('[[stage]]\nthreshold = 1000\ndetector = { kind = "intensity" }')
    with serve(tmp_path) as (url, _):
        image = f"{url.replace('://', '://me:open-sesame@')}/a.zarr"
        after = cli("run", "recipe.toml", image, "-o", "out", "--workers", 1, "--json", "--verbose", cwd=tmp_path)
    assert json.loads(after.stdout)["objects"] > 0
    for source in (
        "cascade_dask.pipeline",
        "started a worker",
        "distributed.scheduler",
        "distributed.worker",
    ):
        assert source in after.stderr
    assert "open-sesame" not in after.stderr
    before = cli("--verbose", "run", "recipe.toml", "a.zarr", "-o", "local", "--workers", 0, cwd=tmp_path)
    assert "the tasks run in this process" in before.stderr


@pytest.mark.parametrize(
    ("detector", "side", "is_light"),
    [
        (cd.detectors.Blob(4), 64, True),
        (cd.detectors.Blob(4), 4096, False),
        (cd.detectors.Function(np.negative), 64, False),
    ],
)
def test_only_a_built_in_filter_on_a_small_image_runs_in_this_process_unasked(detector, side, is_light):
    image = cd.open_image(np.broadcast_to(np.uint8(0), (side, side)))
    with open_executor(ExecutorOptions(), workload_of(cd.Cascade([cd.Stage(detector)]), image)) as executor:
        assert executor.is_serial == is_light


FAULTS_IN_A_THREAD = """
import resource, threading
import numpy as np
from cascade_dask.executor.allocator import HeapReserve

def faults():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(50):
        np.ones(2**20, np.uint8)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

def compare():
    reserve = HeapReserve()
    without = faults()
    reserve.extend_to_this_thread()
    print(without, faults())
    reserve.release()

threading.Thread(target=compare).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator needs the reserve")
def test_a_worker_with_dasks_own_allocator_setting_reuses_its_arrays_memory():
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    environment["MALLOC_TRIM_THRESHOLD_"] = "65536"
    printed = subprocess.check_output([sys.executable, "-c", FAULTS_IN_A_THREAD], env=environment)
    without, with_reserve = map(int, printed.split())
    assert with_reserve < without / 10
