"""Many objects, one long object, many worker slots, and many small images."""

import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import services
import zarr
from distributed import Client

import cascade_dask as cd
from benchmarks.common import WORKERS, peak_memory, report, scratch, timed
from cascade_dask.engine.frontier import Frontier
from cascade_dask.engine.task_size import TaskSizer

SLOTS = 256
SLEEP_S = 0.1
BLOCK = (4, 4)
COHORT_IMAGES = 160
COHORT_SHAPE = (16, 16)
COHORT_SLEEP_S = 5.0
"""A large network's time for a block on one core. A small slide then has work for only 16 of the slots."""
GATE = '[[stage]]\nchannel = 1\ndetector = { kind = "intensity" }\n'
LAST_STAGE = '[[stage]]\nchannel = 0\nblock = {}\ndetector = {{ kind = "intensity" }}\n'


def dots(times):
    """An image with an object at every fourth voxel, and its recipe."""
    image = np.zeros((1, 2000 * times, 2000), np.uint8)
    image[:, ::2, ::2] = 1
    return image, LAST_STAGE.format(256)


def neurite(times):
    """A line that winds through every other row of blocks, of which the gate shows only one end; and its recipe."""
    image = np.zeros((2, 640 * times, 1600), np.uint8)
    image[0, 16::64, 8:-8] = 1
    image[1, 16, 8] = 1
    for turn, y in enumerate(range(16, len(image[0]) - 64, 64)):
        image[0, y : y + 64, 8 if turn % 2 else -9] = 1
    return image, GATE + LAST_STAGE.format([32, 16])


def growth(name, make):
    """How time and the driver's memory grow when the image that `make` gives is ten times as large."""
    seconds = {}
    for times in (1, 10):
        with scratch() as folder:
            image, recipe = make(times)
            zarr.create_array(folder / "a.zarr", data=image, chunks=(1, 512, 512), dimension_names=list("cyx"))
            (folder / "recipe.toml").write_text(recipe)
            args = ("run", folder / "recipe.toml", folder / "a.zarr", "-o", folder / "out", "--workers", WORKERS)
            seconds[times], driver, _ = peak_memory(*args)
            summary = cd.open_result(folder / "out").summary
            files = sum(path.is_file() for path in (folder / "out").rglob("*"))
        counts = f"{summary['objects']:,} objects in {summary['stages'][-1]['blocks_run']:,} blocks"
        report(f"{name}: {counts}", f"{seconds[times]:.1f} s, driver {driver / 1e6:.0f} MB, {files} files")
    ratio = seconds[10] / seconds[1]
    report(f"{name}: ten times the size", f"{ratio:.1f}× the time", "10×, driver 2 GB", ratio <= 11 and driver < 2e9)


def sleeping(seconds):
    """A cascade whose detector takes `seconds` for each block, and no time for the probe's patches."""

    def sleeper(block):
        if block.shape == BLOCK:
            time.sleep(seconds)
        return block

    return cd.Cascade([cd.Stage(sleeper, block=BLOCK, halo=0)])


@contextmanager
def warm_slots():
    """A client of a running cluster, whose workers have imported the package."""
    with services.scheduler(4, SLOTS // 4) as (address, _), Client(address) as client:
        run(client, sleeping(SLEEP_S), (64, 64))
        yield client


def run(client, cascade, shape):
    """The summary of a run on an empty image."""
    with scratch() as folder:
        return cd.run(cascade, np.zeros(shape, np.uint8), folder, client=client, progress=False).summary


def one_large_image(client):
    summary = run(client, sleeping(SLEEP_S), (1280, 1280))
    busy = summary["stages"][0]["blocks_run"] * SLEEP_S / SLOTS / summary["seconds"]
    figure = f"{busy:.0%} busy over {summary['seconds']:.0f} s"
    report(f"{SLOTS} slots on a detector of 100 ms", figure, "90%", busy >= 0.9)


def drivers_ceiling(client):
    take = Frontier.take
    with mock.patch.object(Frontier, "take", lambda self, _: take(self, 1)):
        (stage,) = run(client, sleeping(0), (240, 240))["stages"]
    tasks = stage["blocks_run"] / stage["seconds"]
    blocks = tasks * TaskSizer(is_remote=False).seconds(SLOTS, stage_seconds=0) / SLEEP_S
    figure = f"{tasks:.0f} tasks a second, which at the task size of that run is {blocks:,.0f} blocks"
    report("the driver's ceiling", figure)


def many_small_images(client):
    images = [np.zeros(COHORT_SHAPE, np.uint8) for _ in range(COHORT_IMAGES)]
    with scratch() as folder:
        seconds, cohort = timed(
            lambda: cd.run_cohort(sleeping(COHORT_SLEEP_S), images, folder, client=client, progress=False)
        )
        assert not cohort.failed
        blocks = sum(result.summary["stages"][0]["blocks_run"] for _, result in cohort.results())
    busy = blocks * COHORT_SLEEP_S / SLOTS / seconds
    what = f"{COHORT_IMAGES} images of {blocks // COHORT_IMAGES} blocks of {COHORT_SLEEP_S:.0f} s"
    report(f"{SLOTS} slots on a cohort of {what}", f"{busy:.0%} busy over {seconds:.0f} s", "80%", busy >= 0.8)


def main():
    growth("many objects", dots)
    growth("one long object", neurite)
    with warm_slots() as client:
        one_large_image(client)
        drivers_ceiling(client)
        many_small_images(client)
