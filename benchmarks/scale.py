"""Many objects, one long object, and many worker slots."""

import time
from unittest import mock

import numpy as np
import services
import zarr
from distributed import Client

import cascade_dask as cd
from benchmarks.common import WORKERS, peak_memory, report, scratch
from cascade_dask.engine import stage_scan

SLOTS, SLEEP_S = 256, 0.1
GATE = '[[stage]]\nchannel = 1\ndetector = { kind = "intensity" }\n'
FINE = '[[stage]]\nchannel = 0\nblock = {}\ndetector = {{ kind = "intensity" }}\n'


def dots(times):
    image = np.zeros((1, 2000 * times, 2000), np.uint8)
    image[:, ::2, ::2] = 1
    return image, FINE.format(256)


def neurite(times):
    """A line that winds through every other row of blocks, of which the gate shows only one end."""
    image = np.zeros((2, 640 * times, 1600), np.uint8)
    image[0, 16::64, 8:-8] = image[1, 16, 8] = 1
    for turn, y in enumerate(range(16, len(image[0]) - 64, 64)):
        image[0, y : y + 64, 8 if turn % 2 else -9] = 1
    return image, GATE + FINE.format([32, 16])


def growth(name, make):
    figures = []
    for times in (1, 10):
        with scratch() as folder:
            image, recipe = make(times)
            zarr.create_array(folder / "a.zarr", data=image, chunks=(1, 512, 512), dimension_names=list("cyx"))
            (folder / "recipe.toml").write_text(recipe)
            args = ("run", folder / "recipe.toml", folder / "a.zarr", "-o", folder / "out", "--workers", WORKERS)
            seconds, driver, _ = peak_memory(*args)
            summary = cd.open_result(folder / "out").summary
            files = sum(path.is_file() for path in (folder / "out").rglob("*"))
        counts = f"{summary['objects']:,} objects in {summary['stages'][-1]['blocks_run']:,} blocks"
        report(f"{name}: {counts}", f"{seconds:.1f} s, driver {driver / 1e6:.0f} MB, {files} files")
        figures.append(seconds)
    ratio = figures[1] / figures[0]
    report(f"{name}: ten times the size", f"{ratio:.1f}× the time", "10×, driver 2 GB", ratio <= 11 and driver < 2e9)


def slots():
    def sleeper(block):
        time.sleep(SLEEP_S * (block.shape == (4, 4)))
        return block

    image = np.zeros((1280, 1280), np.uint8)
    with scratch() as folder, services.scheduler(4, SLOTS // 4) as (address, _), Client(address) as client:

        def run(detector, image):
            cascade = cd.Cascade([cd.Stage(detector, block=4, halo=0)])
            return cd.run(cascade, image, folder, client=client, overwrite=True, progress=False).summary

        run(sleeper, image[:64, :64])
        summary = run(sleeper, image)
        busy = summary["stages"][0]["blocks_run"] * SLEEP_S / SLOTS / summary["seconds"]
        report(
            f"{SLOTS} slots on a detector of 100 ms",
            f"{busy:.0%} busy over {summary['seconds']:.0f} s",
            "90%",
            busy >= 0.9,
        )
        with mock.patch.object(
            stage_scan.Frontier, "take", lambda self, _, take=stage_scan.Frontier.take: take(self, 1)
        ):
            summary = run(lambda block: block, image[:240, :240])
    jobs = summary["stages"][0]["blocks_run"] / summary["stages"][0]["seconds"]
    blocks = jobs * SLOTS * stage_scan._DRIVER_S_PER_JOB / SLEEP_S
    report(
        "the driver's ceiling", f"{jobs:.0f} jobs a second, which at the job size of that run is {blocks:,.0f} blocks"
    )


def main():
    growth("many objects", dots)
    growth("one long object", neurite)
    slots()
