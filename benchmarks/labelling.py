"""Threshold and label from Zarr to Zarr, beside dask-image."""

import dask.array as da
import dask_image.ndmeasure

import cascade_dask as cd
from benchmarks.common import WORKERS, median_time, report, scratch, speed_up, timed, warm_client
from cascade_dask.demo.volume import write_volume

SHAPE, BLOCK, THRESHOLD = (256, 1024, 1024), 256, 400


def peer(folder, scheduler):
    """With its default of faces only, which is its cheapest."""
    mask = da.from_zarr(folder / "volume.zarr/0", chunks=BLOCK) > THRESHOLD
    labels, _ = dask_image.ndmeasure.label(mask)
    stored = labels.to_zarr(folder / "peer.zarr", compute=False, overwrite=True)
    stored.compute(scheduler=scheduler)


def main():
    with scratch() as folder:
        write_volume(folder / "volume.zarr", SHAPE, 40, specks=False)

        def ours(block, **options):
            cascade = cd.Cascade([cd.Stage(cd.detectors.Intensity(), 0, THRESHOLD, block=block)], connectivity=1)
            return cd.run(cascade, folder / "volume.zarr", folder / "out", overwrite=True, progress=False, **options)

        on_threads, _ = timed(lambda: peer(folder, "threads"))
        cold = median_time(lambda: ours(BLOCK, workers=WORKERS))
        with warm_client() as client:
            theirs = min(on_threads, timed(lambda: peer(folder, client))[0])
            objects = ours(BLOCK, client=client).summary["objects"]
            few, many = (median_time(lambda block=block: ours(block, client=client)) for block in (BLOCK, BLOCK // 4))
        same = objects == da.from_zarr(folder / "peer.zarr").max().compute()
    report(
        "dask-image, 16 blocks, on threads or the cluster, whichever is faster",
        f"{theirs:.1f} s; the same {objects} objects: {same}",
    )
    report("ours, on a running cluster", f"{few:.2f} s, {theirs / few:.1f}×", "10×", theirs / few >= 10)
    report("ours, with the cluster's start", f"{cold:.2f} s, {theirs / cold:.1f}×", "10×", theirs / cold >= 10)
    speed_up("Threshold and label: dask-image", theirs / cold, 10)
    report("ours, 1,024 blocks", f"{many:.2f} s, {many / few:.2f}× the time", "1.5×", many / few <= 1.5)
