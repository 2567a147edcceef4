"""Where model tasks go. Workers declare GPUs here, or are shown stand-ins for them."""

import os
import sys

import dask
import pytest
from distributed import Client, LocalCluster, get_worker
from helpers import blobs, state

import cascade_dask as cd
from cascade_dask.detectors import Function
from cascade_dask.errors import InputError, RunError
from cascade_dask.executor.devices import share

IMAGE = blobs((64, 64))


def noted(block, stage):
    state.workers[stage].add(get_worker().name)
    return block


STAGES = [
    cd.Stage(Function(noted, {"stage": 0}), 1, 900, block=2),
    cd.Stage(Function(noted, {"stage": 1}, gpu=True), 0, 1000, block=4),
]


@pytest.fixture
def mixed():
    state.workers = {0: set(), 1: set()}
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://", "memory_limit": 0}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as cluster:
        plain = cluster.worker_spec[0]
        cluster.worker_spec["gpu"] = {**plain, "options": {**plain["options"], "resources": {"GPU": 1}}}
        cluster.scale(2)
        with Client(cluster, set_as_default=False) as client:
            client.wait_for_workers(2)
            yield client


def test_only_model_tasks_take_the_gpu_resource(run, mixed):
    run(STAGES, IMAGE, client=mixed)
    assert state.workers == {0: {0, "gpu"}, 1: {"gpu"}}
    assert not any("cascade" in name for worker in mixed.cluster.workers.values() for name in worker.plugins)


def test_a_request_that_no_worker_can_meet_is_an_error(run, monkeypatch):
    monkeypatch.setattr("cascade_dask.executor.devices.visible_gpus", list)
    with pytest.raises(InputError, match="none of the 2 workers has a GPU"):
        run(STAGES, IMAGE, device="cuda")
    with pytest.raises(InputError, match="this machine shows no GPU"):
        run(STAGES, IMAGE, device="cuda", client=None)


def test_a_cluster_that_has_no_workers_is_not_awaited_for_ever(run, mixed):
    mixed.cluster.scale(0)
    mixed.sync(mixed.cluster._correct_state)
    with dask.config.set({"cascade-dask.worker-wait": "0.2 s"}), pytest.raises(RunError, match="has lacked a worker"):
        run(STAGES, IMAGE, client=mixed)


@pytest.mark.parametrize("gpus", [1, 2, 3, 8])
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_every_gpu_is_used_and_workers_may_share(gpus, workers):
    shares = [share(gpus, rank, workers) for rank in range(workers)]
    assert all(shares)
    assert {gpu for mine in shares for gpu in mine} == set(range(gpus))
    assert sum(map(len, shares)) == max(gpus, workers)


def test_local_gpus_are_found_and_each_gets_a_worker(run, tmp_path, monkeypatch):
    from cascade_dask.executor.devices import visible_gpus

    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!{sys.executable}\nprint('GPU 0: A (UUID: a)\\nGPU 1: B (UUID: b)')\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def note_device(block):
        import time

        (tmp_path / f"saw-{os.environ['CUDA_VISIBLE_DEVICES']}").touch()
        time.sleep(0.02 * (len(list(tmp_path.glob("saw-*"))) < 2))
        return block

    visible_gpus.cache_clear()
    try:
        run([cd.Stage(Function(note_device, gpu=True), 0, 1000, block=2)], IMAGE, client=None, workers=3)
    finally:
        visible_gpus.cache_clear()
    assert sorted(path.name for path in tmp_path.glob("saw-*")) == ["saw-0", "saw-1"]
