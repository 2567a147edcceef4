"""How a cohort's images overlap, and what they share."""

import threading

import numpy as np
import pytest
from helpers import blobs, reference, state

import cascade_dask as cd
from cascade_dask.cohort import schedule
from cascade_dask.detectors import Intensity
from cascade_dask.detectors.base import Detector, Filter, InputSpec

SLOTS = 6


@pytest.fixture(scope="module")
def wide():
    """A client with more slots than one small image can use."""
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://", "set_as_default": False}
    with Client(n_workers=1, threads_per_worker=SLOTS, processes=False, memory_limit=0, **options) as client:
        yield client


def meets_the_others(block):
    if block.shape == (9, 9):
        state.barrier.wait(20)
    return block


def test_images_of_one_block_each_fill_all_slots(wide, tmp_path):
    state.barrier = threading.Barrier(SLOTS)
    cascade = cd.Cascade([cd.Stage(meets_the_others, 0, 0.25, halo=0, align=1)])
    found = cd.run_cohort(cascade, [np.eye(9) for _ in range(SLOTS)], tmp_path, client=wide, progress=False)
    assert [row["objects"] for row in found.rows] == [1] * SLOTS


def test_large_images_overlap_only_two_at_a_time(wide, tmp_path, monkeypatch):
    running, most = set(), []
    run = schedule.ImageRuns.run

    def counted(self, member, *args):
        running.add(member)
        most.append(len(running))
        try:
            return run(self, member, *args)
        finally:
            running.remove(member)

    monkeypatch.setattr(schedule.ImageRuns, "run", counted)
    monkeypatch.setattr(schedule, "_BYTES_PER_SLOT", 100)
    state.barrier = threading.Barrier(2)
    cascade = cd.Cascade([cd.Stage(meets_the_others, 0, 0.25, halo=0, align=1)])
    assert cd.run_cohort(cascade, [np.eye(9) for _ in range(4)], tmp_path, client=wide, progress=False).count == 4
    assert max(most) == 2


class Network(Detector):
    """Its halo must be measured, and does not depend on the objects."""

    kind = "network"
    states_halo = False

    def settings(self):
        return {"kind": self.kind}

    def load(self, view, device):
        state.threads.add(threading.current_thread())
        return Filter(InputSpec(2), lambda voxels: voxels[0] * 1.0)


def test_a_network_is_probed_once_also_when_a_serial_cohort_resumes(tmp_path, monkeypatch):
    from cascade_dask.engine import plan

    probed = []
    probe = plan.probe
    monkeypatch.setattr(plan, "probe", lambda stage, *args: probed.append(stage.image.dtype) or probe(stage, *args))
    state.threads = set()
    count = reference(blobs((32, 32)), 1000).max()
    images = [blobs((32, 32)).astype(dtype) for dtype in ("int32", "int32", "int32", "int32", "uint16")]
    cascade = cd.Cascade([cd.Stage(Network(), 0, 1000)])
    assert cd.run_cohort(cascade, images[:2], tmp_path, workers=0, progress=False).count == 2 * count
    assert probed == ["int32"]
    assert cd.run_cohort(cascade, images, tmp_path, workers=0, progress=False).count == 5 * count
    assert probed == ["int32", "int32", "uint16"]
    assert state.threads == {threading.main_thread()}


def test_a_changed_image_is_to_be_deleted_and_not_the_cohort_overwritten(tmp_path, capsys):
    cascade = cd.Cascade([cd.Stage(Intensity())])
    cd.run_cohort(cascade, {"a": np.eye(9), "b": np.eye(9)}, tmp_path, workers=0, progress=False)
    again = cd.run_cohort(cascade, {"a": np.eye(9), "b": np.eye(9)[::-1]}, tmp_path, workers=0)
    assert f"Delete {tmp_path}/images/b and run again" in again.failed["b"]
    assert "overwrite" not in again.failed["b"]
    told = capsys.readouterr().err
    assert told.index("a (1 of 2), finished: 1 objects") < told.index("b (2 of 2), failed: ")


def test_an_image_that_a_shared_gate_skips_whole_is_named(tmp_path):
    bright = np.random.default_rng(0).integers(90, 110, (512, 512)).astype(np.uint16)
    dim = bright.copy()
    for corner in range(20, 500, 48):
        bright[corner : corner + 6, corner : corner + 6] = 50000
        dim[corner, corner] = 501
    cascade = cd.Cascade([cd.Stage(Intensity(), 0, 500, block=16)])
    with pytest.warns(cd.CascadeWarning, match="flagged no block, so their count is 0: dim"):
        cd.run_cohort(cascade, {"bright": bright, "dim": dim}, tmp_path, recall=0.99, workers=0, progress=False)
