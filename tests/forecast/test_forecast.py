"""What `plan` shows is what `run` runs."""

import numpy as np
import pytest
from helpers import blobs, pyramid
from scipy import ndimage

import cascade_dask as cd
from cascade_dask.detectors import Blob, Function, Intensity, Mask

PLANE = pyramid(blobs((330, 400), sigma=4), [2, 4])
STACK = pyramid(blobs((6, 60, 70)), [(1, 2, 2)])


def smoothed(block):
    return ndimage.gaussian_filter(block.astype(np.float32), 2)


def dilated_at_one_value(block):
    """Synthetic patches do not show its reach."""
    return ndimage.binary_dilation(block == 1234, iterations=5)


GATE = cd.Stage(Intensity(), 1, 1000)
CASES = {
    "declared halos": ([cd.Stage(Blob(4), 1, 20), cd.Stage(Blob(8), 0, 20)], PLANE, None),
    "measured halos": ([cd.Stage(smoothed, 2, 900), cd.Stage(smoothed, 0, 1000)], PLANE, None),
    "a raised halo": ([GATE, cd.Stage(smoothed, 0, 1000, halo=2)], PLANE, None),
    "a stated grid": ([GATE, cd.Stage(smoothed, 0, 1000, block=48, halo=12, align=4)], PLANE, None),
    "one block": ([cd.Stage(lambda block: block > 0.9 * block.max(), block=32)], PLANE, None),
    "a computed level": ([cd.Stage(Intensity(), 3, 900), cd.Stage(Intensity(), 0, 1000, block=64)], PLANE, None),
    "a region": ([cd.Stage(Intensity(), 1, 1000, block=32), cd.Stage(Blob(8), 0, 20, block=40)], PLANE, "y=90:170"),
    "a mask": ([cd.Stage(Mask(np.array([[1, 0]])), 2), cd.Stage(Intensity(), 0, 1000, block=64)], PLANE, None),
    "planes": ([GATE, cd.Stage(Function(smoothed, ndim=2), 0, 1000, block=(2, 32, 32))], STACK, None),
}
LAYOUT = ("level", "block", "halo", "align", "blocks_total")


@pytest.mark.parametrize("name", CASES)
def test_plan_shows_the_blocks_and_halos_that_run_uses(run, name):
    stages, image, region = CASES[name]
    shown = cd.plan(cd.Cascade(stages), image, region=region).to_dict()["stages"]
    used = run(stages, image, region=region, workers=0).summary["stages"]
    for shown_stage, used_stage in zip(shown, used, strict=True):
        np.testing.assert_equal({key: shown_stage[key] for key in LAYOUT}, {key: used_stage[key] for key in LAYOUT})
    assert shown[0]["blocks"] == used[0]["blocks_run"]


def test_workers_measure_the_halo_that_plan_does(run):
    stages, image, _ = CASES["measured halos"]
    shown = [list(stage.halo) for stage in cd.plan(cd.Cascade(stages), image).stages]
    assert shown == [stage["halo"] for stage in run(stages, image).summary["stages"]]


def test_only_real_objects_make_a_run_use_a_longer_halo_than_planned(run):
    stages = [cd.Stage(dilated_at_one_value, block=16)]
    image = np.zeros((64, 64), np.uint16)
    (shown,) = cd.plan(cd.Cascade(stages), image).stages
    assert run(stages, image, workers=0).summary["stages"][0]["halo"] == list(shown.halo)
    image[15, 17] = 1234
    assert min(run(stages, image, workers=0).summary["stages"][0]["halo"]) >= 5 > max(shown.halo)
