"""Peak memory of a dense run as the volume grows, and of one worker on the worst kinds of foreground."""

import contextlib
import subprocess
import time

import numpy as np
import psutil
import zarr

import cascade_dask as cd
from benchmarks.common import COMMAND, THRESHOLD_RECIPE, WORKERS, peak_memory, report, scratch
from cascade_dask.demo.volume import write_volume

WORKER_BYTES = 10**9
SHAPE = (64, 512, 512)


def growth():
    peaks = []
    for times in (1, 10):
        with scratch() as folder:
            (folder / "recipe.toml").write_text(THRESHOLD_RECIPE)
            write_volume(folder / "volume.zarr", (256, 512 * times, 1024), 20 * times)
            args = ("run", folder / "recipe.toml", folder / "volume.zarr", "-o", folder / "out")
            seconds, driver, total = peak_memory(*args, "--dense", "--workers", WORKERS)
        peaks.append(total)
        report(f"256×{512 * times}×1024", f"{total / 1e6:.0f} MB in all, driver {driver / 1e6:.0f} MB, {seconds:.1f} s")
    report("ten times the volume", f"{peaks[1] / peaks[0]:.2f}× the memory", "1.2×", peaks[1] / peaks[0] <= 1.2)


def noise(shape=SHAPE):
    return np.random.default_rng(0).integers(0, 2, shape, np.uint8)


def checkerboard(shape=SHAPE):
    z, y, x = (index.astype(np.uint8) for index in np.indices(shape, sparse=True))
    return (z + y + x) % 2


def solid():
    return np.ones((128, 512, 512), np.uint8)


def fibres():
    voxels, steps = np.zeros((256, 512, 512), np.uint8), np.arange(250)
    for y, x in ((0, 0), (0, 256), (256, 0), (256, 256)):
        voxels[steps, y + steps, x + steps] = 1
    return voxels


def balls():
    """A lattice of 11,264 balls that touch: with its runs, nearly the most that `split` takes as one component."""
    ball = np.linalg.norm(np.indices((16, 16, 16)) - 7.5, axis=0) <= 8.4
    return np.tile(ball.astype(np.uint8), (11, 32, 32))


# For each case: its voxels, the cascade's connectivity, and further keys of its stage.
FOREGROUNDS = {
    "50% noise, 64×512×512": (noise, 3, ""),
    "the same in one block": (noise, 3, "block = [64, 512, 512]"),
    "a checkerboard as one object": (checkerboard, 3, ""),
    "a checkerboard as one-voxel objects": (checkerboard, 1, ""),
    "the same in one block, by faces": (checkerboard, 1, "block = [64, 512, 512]"),
    "a checkerboard of 32×256×512 with 40 channels": (lambda: np.stack([checkerboard((32, 256, 512))] * 40), 1, ""),
    "one solid object of 128×512×512": (solid, 3, ""),
    "split: one solid object of 128×512×512": (solid, 3, "split = 12"),
    "split: 4 fibres of 250 voxels": (fibres, 3, "split = 12"),
    "split: 50% noise, 64×512×512": (noise, 3, "split = 12"),
    "split: 11,264 balls in one component of 176×512×512": (balls, 3, "split = 16"),
}


def worker_peak(*args):
    """Run a command with one worker. Gives the worker's peak resident bytes, and its CPU seconds."""
    process = psutil.Popen(
        [COMMAND, *map(str, args), "--workers", "1"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    peak, seconds = 0, 0.0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for worker in process.children():
                peak = max(peak, worker.memory_info().rss)
                seconds = max(seconds, worker.cpu_times().user + worker.cpu_times().system)
        time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"cascade-dask {args[0]} exited with {process.returncode}")
    return peak, seconds


def foreground(name):
    make, connectivity, keys = FOREGROUNDS[name]
    with scratch() as folder:
        voxels = make()
        axes = list("czyx"[-voxels.ndim :])
        zarr.create_array(folder / "a.zarr", data=voxels, chunks=(1, 64, 64, 64)[-voxels.ndim :], dimension_names=axes)
        stage = f'[[stage]]\nchannel = 0\ndetector = {{ kind = "intensity" }}\n{keys}\n'
        (folder / "recipe.toml").write_text(f"connectivity = {connectivity}\n{stage}")
        peak, seconds = worker_peak("run", folder / "recipe.toml", folder / "a.zarr", "-o", folder / "out")
        objects = cd.open_result(folder / "out").summary["objects"]
    figure = f"{objects:,} objects, {peak / 1e6:.0f} MB in the worker, {seconds:.1f} s of its CPU"
    report(name, figure, "1 GB", peak <= WORKER_BYTES)


def main():
    growth()
    for name in FOREGROUNDS:
        foreground(name)
