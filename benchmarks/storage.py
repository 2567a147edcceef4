"""Runs on a real S3 server behind a slow proxy: the bytes fetched, and the time beside a local disk."""

import contextlib
import dataclasses
import shutil

import numpy as np
import s3fs
from helpers import minio

import cascade_dask as cd
from benchmarks.common import WORKERS, report, scratch, timed
from benchmarks.models import HALO, prepare
from benchmarks.proxy import proxy
from cascade_dask.geometry import Box

SHAPE, SOMAS, DELAY_S = (192, 512, 512), 6, 0.05


def needed_bytes(result, volume, image):
    """The stored size of every chunk under a block that ran, or under its halo."""
    total = 0
    for stage, mask in zip(result.summary["stages"], result.masks, strict=True):
        level = image.levels[stage["level"]]
        blocks = (Box.between(at, at + 1).scale(stage["block"]) for at in np.argwhere(np.asarray(mask)))
        boxes = (block.grow(stage["halo"]).intersect(Box.of(level.shape)) for block in blocks)
        chunks = {chunk for box in boxes for chunk in box.cells(level.chunks).points()}
        total += sum(volume.joinpath(str(stage["level"]), "c", *map(str, chunk)).stat().st_size for chunk in chunks)
    return total


def main():
    if not shutil.which("minio"):
        print("skipped: minio is not on PATH")
        return
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch())
        cascade, _ = prepare(folder, SHAPE, SOMAS)
        gate, fine = cascade.stages
        cascade, volume = cd.Cascade([gate, dataclasses.replace(fine, halo=HALO)]), folder / "volume.zarr"
        options = stack.enter_context(minio(folder / "minio"))
        s3fs.S3FileSystem(**options).put(str(volume), "test/volume.zarr", recursive=True)
        endpoint, received = stack.enter_context(proxy(options["endpoint_url"], DELAY_S))

        def run(chosen, source):
            image = cd.open_image(source, storage_options=options | {"endpoint_url": endpoint})
            return cd.run(chosen, image, folder / "out", workers=WORKERS, overwrite=True, progress=False)

        run(cascade, volume)  # So that no timed run is the first to load the libraries from disk.
        for name, chosen in {"cascade": cascade, "dense run": cascade.dense()}.items():
            local, result = timed(lambda chosen=chosen: run(chosen, volume))
            table, before = result.objects, received.value
            remote, result = timed(lambda chosen=chosen: run(chosen, "s3://test/volume.zarr"))
            fetched, needed = received.value - before, needed_bytes(result, volume, cd.open_image(volume))
            assert result.objects.equals(table)
            figure = f"{remote:.1f} s against {local:.1f} s, {remote / local:.2f}×"
            report(
                f"{name}, S3 with {DELAY_S * 1e3:.0f} ms a request against a disk",
                figure,
                "1.15×",
                remote <= 1.15 * local,
            )
            figure = f"{fetched / 1e6:.0f} MB against {needed / 1e6:.0f} MB, {fetched / needed:.2f}×"
            report(f"{name}, bytes fetched against those of the chunks needed", figure, "1.3×", fetched <= 1.3 * needed)
