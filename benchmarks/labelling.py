"""Threshold and label from Zarr to Zarr, beside dask-image and cc3d. Every time is the median of three.

All join voxels by faces only, which is the peers' cheapest. Only ours also makes a table and a report.
"""

import cc3d
import dask.array as da
import dask_image.ndmeasure
import tensorstore

import cascade_dask as cd
from benchmarks.common import WORKERS, median_time, report, scratch, share_allocator, speed_up, warm_client
from cascade_dask.demo.volume import write_volume

SHAPE, BLOCK, THRESHOLD, SOMAS = (256, 1024, 1024), 256, 400, 40


def by_dask_image(folder, **options):
    mask = da.from_zarr(folder / "volume.zarr/0", chunks=BLOCK) > THRESHOLD
    labels, _ = dask_image.ndmeasure.label(mask)
    labels.to_zarr(folder / "dask-image.zarr", compute=False, overwrite=True).compute(**options)


def read_volume(folder):
    """By tensorstore, as we read."""
    return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{folder}/volume.zarr/0"}).result().read().result()


def by_cc3d(volume):
    """It has no threads to give, and holds the whole volume in memory."""
    return cc3d.connected_components(volume > THRESHOLD, connectivity=6)


def by_cc3d_on_disk(folder):
    labels = by_cc3d(read_volume(folder))
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/cc3d.zarr", "metadata": {"codecs": ["bytes", "zstd"]}}
    layout = tensorstore.ChunkLayout(chunk_shape=[64] * 3)
    options = {"dtype": labels.dtype, "shape": labels.shape, "chunk_layout": layout}
    tensorstore.open(spec, create=True, delete_existing=True, **options).result().write(labels).result()


def is_same(result, path):
    """Whether a peer's labels have our foreground, in as many objects."""
    theirs = da.from_zarr(path, chunks=BLOCK)
    return bool(theirs.max() == result.count) and bool(((theirs > 0) == (result.labels > 0)).all())


def main():
    share_allocator()
    with scratch() as folder:
        write_volume(folder / "volume.zarr", SHAPE, SOMAS, specks=False)

        def ours(block, **options):
            cascade = cd.Cascade([cd.Stage(cd.detectors.Intensity(), 0, THRESHOLD, block=block)], connectivity=1)
            return cd.run(cascade, folder / "volume.zarr", folder / "out", overwrite=True, progress=False, **options)

        volume = read_volume(folder)
        in_memory = median_time(lambda volume=volume: by_cc3d(volume))
        del volume
        on_disk = median_time(lambda: by_cc3d_on_disk(folder))
        on_threads = median_time(lambda: by_dask_image(folder, scheduler="threads", num_workers=WORKERS))
        cold = median_time(lambda: ours(BLOCK, workers=WORKERS))
        with warm_client() as client:
            on_cluster = median_time(lambda: by_dask_image(folder, scheduler=client))
            warm = median_time(lambda: ours(BLOCK, client=client))
            many = median_time(lambda: ours(BLOCK // 4, client=client))
        result = cd.open_result(folder / "out")
        same = {peer: is_same(result, folder / f"{peer}.zarr") for peer in ("dask-image", "cc3d")}
    report("ours", f"{cold:.2f} s with the cluster's start, {warm:.2f} s on a running cluster; {result.count} objects")
    report("ours, in 64 times the blocks", f"{many:.2f} s, {many / warm:.2f}× the time", "1.5×", many / warm <= 1.5)
    report("dask-image", f"{on_threads:.1f} s on threads, {on_cluster:.1f} s on the running cluster")
    comparisons = [
        ("dask-image", min(on_threads, on_cluster), same["dask-image"], 10),
        ("cc3d, Zarr to Zarr", on_disk, same["cc3d"], 1),
        ("cc3d, in memory", in_memory, same["cc3d"], 1),
    ]
    for name, theirs, agrees, target in comparisons:
        figure = f"{theirs:.2f} s; ours is {theirs / cold:.2f}× as fast, or {theirs / warm:.2f}× on a running cluster"
        met = agrees and theirs / cold >= target
        report(f"against {name}", f"{figure}; the same objects: {agrees}", f"{target}×, the same objects", met)
        speed_up(f"Threshold and label: {name}", theirs / cold, target)
