"""Runs on chunks that suit no block, beside the same voxels in cubes: CPU seconds of all processes, and memory."""

import contextlib
import resource
import shutil
import subprocess
import time
from typing import NamedTuple

import imagecodecs
import numpy as np
import psutil
import pyarrow.parquet
import tensorstore
import tifffile

from benchmarks.common import COMMAND, WORKERS, report, scratch

DENSE = """
[[stage]]
level = 0
threshold = 400
min_size = 20
detector = { kind = "intensity" }
"""
GATED = (
    """
[[stage]]
level = 2
downsample = "max"
threshold = 400
detector = { kind = "intensity" }
"""
    + DENSE
)
CUBES = (64, 64, 64)
VOXELS_PER_OBJECT = 2**22


class Cost(NamedTuple):
    """`seconds` are CPU seconds of all processes, and `memory` the peak resident bytes of the largest."""

    seconds: float
    memory: int


def cost(*args):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    memory = 0
    command = [COMMAND, *map(str, args), "--workers", str(WORKERS)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            memory = max(memory, *(member.memory_info().rss for member in (process, *process.children())))
        time.sleep(0.03)
    if process.returncode:
        raise RuntimeError(f"cascade-dask {args[0]} exited with {process.returncode}")
    return Cost(used() - before, memory)


def volume(shape):
    """Camera noise with bright cubes. Planes are windows of one field of noise, which is quicker to draw."""
    random = np.random.default_rng(0)
    noise = random.integers(96, 128, (shape[1] + shape[0], shape[2]), np.uint16)
    voxels = np.stack([noise[z : z + shape[1]] for z in range(shape[0])])
    for z, y, x in random.integers(0, np.maximum(np.subtract(shape, 6), 1), (voxels.size // VOXELS_PER_OBJECT, 3)):
        voxels[z : z + 6, y : y + 6, x : x + 6] = 1000
    return voxels


def write_zarr(path, voxels, chunks):
    metadata = {"chunks": list(chunks), "compressor": {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1}}
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
    context = tensorstore.Context({"file_io_sync": False})
    array = tensorstore.open(spec, create=True, dtype=voxels.dtype, shape=voxels.shape, context=context).result()
    array.write(voxels).result()
    return path


def write_planes(path, voxels, rows=None):
    """Deflated TIFFs with strips of `rows`, or with one strip."""
    path.mkdir()
    for z, plane in enumerate(voxels):
        options = {"compression": "zlib", "compressionargs": {"level": 1}, "rowsperstrip": rows or len(plane)}
        tifffile.imwrite(path / f"z{z}.tif", plane, **options)
    return path


def write_picture(path, plane):
    path.write_bytes(imagecodecs.png_encode(plane, level=1))
    return path


def run(image, recipe):
    """The cost of a run, and its count of objects."""
    file = image.with_name("recipe.toml")
    file.write_text(recipe)
    out = image.with_name("out")
    spent = cost("run", file, image, "-o", out)
    count = pyarrow.parquet.read_table(out / "objects.parquet").num_rows
    shutil.rmtree(out)
    return spent, count


def compare(name, ours, count, baseline, expected, most):
    assert count == expected > 0, f"{name}: {count} objects for {expected}"
    ratio = ours.seconds / baseline
    figure = f"{ours.seconds:.1f} s against {baseline:.1f} s, {ratio:.2f}×; largest process {ours.memory / 1e6:.0f} MB"
    report(name, figure, f"{most}×", ratio <= most)


def against_cubes(shape, layouts, recipes):
    """Compare each of `layouts`, a function that writes the voxels into a folder, with cubes."""
    with scratch() as folder:
        voxels = volume(shape)
        cubes = write_zarr(folder / "cubes", voxels, CUBES)
        images = {name: write(folder / f"layout-{at}", voxels) for at, (name, write) in enumerate(layouts.items())}
        del voxels
        for kind, recipe in recipes.items():
            baseline, expected = run(cubes, recipe)
            for name, image in images.items():
                title = f"{'×'.join(map(str, shape))}, {name}, {kind}, against cubes"
                compare(title, *run(image, recipe), baseline.seconds, expected, 3)


def against_pyramid(name, write):
    with scratch() as folder:
        image = write(folder)
        converting = cost("pyramid", image, "-o", folder / "pyramid.zarr")
        running, expected = run(folder / "pyramid.zarr", DENSE)
        baseline = converting.seconds + running.seconds
        compare(f"{name}, against pyramid and run", *run(image, DENSE), baseline, expected, 1)


def chunked(chunks):
    return lambda path, voxels: write_zarr(path, voxels, chunks)


def main():
    against_cubes((40, 4096, 4096), {"a chunk a plane": chunked((1, 4096, 4096))}, {"dense": DENSE, "gated": GATED})
    layouts = {
        "one chunk": chunked((128, 1024, 1024)),
        "a chunk for 16 rows": chunked((1, 16, 1024)),
        "pencils along z": chunked((128, 8, 8)),
    }
    against_cubes((128, 1024, 1024), layouts, {"dense": DENSE})
    for count, *plane in ((64, 2160, 2560), (3, 10774, 10098)):
        name = f"{count} one-strip TIFF planes of {plane[0]}×{plane[1]}"
        against_pyramid(name, lambda folder, shape=(count, *plane): write_planes(folder / "planes", volume(shape)))
    against_pyramid("one PNG of 8192²", lambda folder: write_picture(folder / "a.png", volume((1, 8192, 8192))[0]))
