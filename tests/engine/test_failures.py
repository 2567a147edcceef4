"""Guarantee 4: a failure is never background."""

import collections
import os
import shutil
import signal
import time

import numpy as np
import pytest
from helpers import blobs, pyramid, reference, serve, state, write_ome

import cascade_dask as cd
from cascade_dask import retry
from cascade_dask.detectors import Intensity
from cascade_dask.engine import scan_task
from cascade_dask.errors import InputError, RunError

STAGES = [cd.Stage(Intensity(), 1, 1000), cd.Stage(Intensity(), 0, 1000, block=16)]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "_PAUSES_S", (0, 0, 0))


@pytest.fixture
def stored(tmp_path):
    return write_ome(tmp_path / "a.zarr", pyramid(blobs((64, 64)), [2]))


@pytest.mark.parametrize("keep", [0, 20])
def test_a_truncated_coarse_chunk_fails_the_run_and_it_then_resumes(run, stored, tmp_path, keep):
    chunk = stored / "1/c/1/0"
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:keep])
    with pytest.raises(RunError, match=r"stage 0, .* of level 1: reading failed.*1/c/1/0"):
        run(STAGES, stored, tmp_path / "out")
    with pytest.raises(cd.CascadeError):
        cd.open_result(tmp_path / "out")
    chunk.write_bytes(whole)
    np.testing.assert_array_equal(run(STAGES, stored, tmp_path / "out").labels, reference(blobs((64, 64)), 1000))


@pytest.mark.parametrize("status", [403, 504])
def test_a_refused_or_timed_out_request_is_an_error(run, stored, status):
    with serve(stored.parent, lambda path: status * path.endswith("1/c/0/1")) as (url, _):
        with pytest.raises(RunError, match=rf"level 1: reading failed.*{status}") as caught:
            run(STAGES, f"{url.replace('//', '//me:hunter2@')}/a.zarr")
        assert "hunter2" not in str(caught.value)


def test_reads_that_fail_once_are_tried_again(run, stored):
    seen = collections.Counter()

    def answer(path):
        seen[path] += 1
        return 503 * ("/c/" in path and seen[path] == 1)

    with serve(stored.parent, answer) as (url, _):
        np.testing.assert_array_equal(run(STAGES, f"{url}/a.zarr").labels, reference(blobs((64, 64)), 1000))


def fails_once_a_block(block):
    if block.shape == (8, 8) and block.tobytes() not in state.seen:
        state.seen.add(block.tobytes())
        raise OSError("not now")
    return block


def test_a_detector_that_fails_once_on_every_block_is_tried_again(run):
    state.seen, image = set(), blobs((64, 64))
    result = run([cd.Stage(fails_once_a_block, 0, 1000, block=8, halo=0)], image)
    assert len(state.seen) == 64
    np.testing.assert_array_equal(result.labels, reference(image, 1000))


def test_an_error_names_its_block_and_cause(run):
    image = np.zeros((32, 32), np.float32)
    image[20, 9] = -1

    def picky(block):
        if (block == -1).any():
            raise KeyError("no negatives")
        return block

    with pytest.raises(RunError, match=r"block y=16:24,x=8:16 of level 0: the detector failed.*no negatives.*, line"):
        run([cd.Stage(picky, block=8, halo=0)], image)


@pytest.mark.parametrize("as_gate", [False, True])
def test_nan_is_an_error(run, as_gate):
    image = np.zeros((32, 32), np.float32)
    image[30, 1] = np.nan
    with pytest.raises(RunError, match=r"block y=24:32,x=0:8 .*NaN"):
        run([cd.Stage(Intensity(), block=8)] * (1 + as_gate), image)


def test_a_last_stage_that_always_raises_fails_before_the_gate_runs(run, tmp_path):
    with pytest.raises(RunError, match=r"stage 1, block .*ZeroDivisionError"):
        run([STAGES[0], cd.Stage(lambda block: 1 // 0)], blobs((64, 64)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_detector_that_kills_its_worker_fails_with_the_cause(run):
    def crash(block):
        if block.shape == (8, 8) and block[0, 0] == 7:
            os._exit(3)
        return block

    image = np.zeros((16, 16), np.uint8)
    image[8, 8] = 7
    with pytest.raises(RunError, match=r"workers were killed in stage 0.*with status 3"):
        run([cd.Stage(crash, block=8, halo=0)], image, client=None, workers=1)


def test_a_killed_worker_is_replaced(run, tmp_path):
    def crash_once(block):
        if block.shape == (8, 8) and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)
        return block

    image = blobs((32, 32))
    result = run([cd.Stage(crash_once, 0, 1000, block=8, halo=0)], image, client=None, workers=1)
    assert (tmp_path / "crashed").exists()
    np.testing.assert_array_equal(result.labels, reference(image, 1000))


@pytest.mark.parametrize("background", [0, 100])
@pytest.mark.parametrize("missing", [[2], [1, 2]])
def test_a_half_built_pyramid_fails_and_a_sparse_one_does_not(run, tmp_path, background, missing):
    image = np.full((256, 256), background, np.uint16)
    image[10:13, 10:13] = image[201:204, 141:144] = 9000
    path = write_ome(tmp_path / "a.zarr", pyramid(image, [2, 4], np.mean), chunks=16)
    stages = [cd.Stage(Intensity(), 2, 500), cd.Stage(Intensity(), 0, 500, block=16)]
    assert run(stages, path).summary["objects"] == 2
    for level in missing:
        shutil.rmtree(path / f"{level}/c/{201 // 2**level // 16}")
    with pytest.raises(RunError, match=r"incomplete: the chunk y=48:64,.* of level 2 is absent"):
        run(stages, path)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (cd.Stage(lambda block: block[1:]), r"returned shape \(63, 64\), but must return one score a voxel"),
        (cd.Stage(lambda block: None), "returned NoneType"),
        (cd.Stage(lambda block: block.sum()), r"returned shape \(\)"),
        (cd.Stage(lambda block: block.astype(str)), "must return real numbers"),
        (cd.Stage(lambda block: block * np.nan), "NaN"),
        (cd.Stage(Intensity(), level=9), "level 9 does not exist"),
        (cd.Stage(Intensity(), level=2), "from coarse to fine"),
        (cd.Stage(Intensity(), level="2 um"), "does not state its voxel size"),
        (cd.Stage(Intensity(), channel=1), "channel 1 does not exist"),
        (cd.Stage(Intensity(), block=(4, 4, 4)), "block has 3 entries"),
        (cd.Stage(cd.detectors.Blob(8), halo=1), "this detector needs"),
        (cd.Stage(cd.detectors.Tissue()), "takes an RGB image"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(run, tmp_path, stage, message):
    with pytest.raises(InputError, match=rf"stage 1.*{message}"):
        run([STAGES[0], stage], blobs((64, 64)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("region", ["q=0:4", "x=9:3", "x=500:600", "x=4", "x=-1:5", "x=0:4,x=1:2", "x=0:8:2", 7])
def test_bad_regions(run, region):
    with pytest.raises(InputError, match="region"):
        run(STAGES, blobs((64, 64)), region=region)


def test_a_worker_that_dies_holding_a_finished_result_is_replaced(run, monkeypatch):
    import dask
    from distributed import Client

    gather, killed = Client._gather, []

    async def kill_first(client, *args, **options):
        if not killed:
            killed.extend((await client._run(os.getpid)).values())
            os.kill(killed[0], signal.SIGKILL)
        return await gather(client, *args, **options)

    monkeypatch.setattr(Client, "_gather", kill_first)
    with dask.config.set({"distributed.comm.timeouts.connect": "3s"}):  # How long Dask asks the dead worker.
        result = run(STAGES, blobs((64, 64)), client=None, workers=1)
    assert killed and result.summary["objects"] > 0


def test_a_worker_that_stays_paused_fails_the_run_and_it_resumes(run, client, tmp_path, monkeypatch):
    from distributed.core import Status

    monkeypatch.setattr("cascade_dask.executor.workers.PAUSED_S", 0.5)
    workers = client.cluster.workers.values()

    def pausing(step):
        def paused(*args):
            for worker in workers:
                worker.loop.add_callback(setattr, worker, "status", Status.paused)
            time.sleep(0.2)
            return step(*args)

        return paused

    stages = [cd.Stage(Intensity(), 0, 1000, block=8)]
    try:
        with monkeypatch.context() as patch, pytest.raises(RunError, match="has paused the worker"):
            patch.setattr("cascade_dask.engine.scan_task.detection_for", pausing(scan_task.detection_for))
            run(stages, blobs((64, 64)), tmp_path / "out")
    finally:
        for worker in workers:
            worker.loop.add_callback(setattr, worker, "status", Status.running)
    np.testing.assert_array_equal(
        run(stages, blobs((64, 64)), tmp_path / "out").labels, reference(blobs((64, 64)), 1000)
    )
