"""A dense run from Zarr to Zarr beside the usual ways to do one, with the same network, context and precision.

Every side has the same allocator settings, memory layout and number of cores, and a network that has run before.
"""

import dataclasses
import functools
from typing import NamedTuple

import dask.array as da
import dask_image.ndmeasure
import numpy as np
import torch
import zarr
from distributed import wait
from monai.inferers import sliding_window_inference
from skimage.measure import label

import cascade_dask as cd
from benchmarks.common import WORKERS, report, scratch, share_allocator, speed_up, timed, warm_client
from benchmarks.models import HALO, Timed, loaded, prepare

SHAPE, BLOCK, SOMAS = (256, 512, 512), 64, 20


@functools.cache
def network_of(folder):
    return loaded(Timed(folder / "log"), folder)


def predict(values, folder):
    with torch.inference_mode():
        return network_of(folder)(((values - 200) / 200).to(memory_format=torch.channels_last_3d))


def warm_up(folder):
    sliding_window(np.zeros((BLOCK + 2 * HALO,) * 3), folder)


def overlapped(folder):
    def foreground(block):
        return predict(torch.from_numpy(block.astype(np.float32))[None, None], folder)[0, 0].numpy() > 0

    image = da.from_zarr(folder / "volume.zarr/0")
    mask = image.map_overlap(foreground, depth=HALO, boundary="none", meta=np.empty((0, 0, 0), bool))
    # dask-image is far faster on a few large chunks, and would run the network several times on a lazy mask.
    wait(mask := mask.rechunk(256).persist())
    wait(labels := dask_image.ndmeasure.label(mask)[0].persist())
    labels.to_zarr(folder / "dask.zarr")
    return int(labels.max())


@torch.inference_mode()
def sliding_window(voxels, folder):
    values = torch.from_numpy(voxels.astype(np.float32))[None, None]
    side = BLOCK + 2 * HALO
    logits = sliding_window_inference(values, side, 1, lambda part: predict(part, folder), overlap=2 * HALO / side)
    return logits[0, 0].numpy() > 0


def slab_foreground(folder, start, stop):
    """The foreground from `start` to `stop` of the last axis, seen with its halo."""
    first = max(start - HALO, 0)
    voxels = zarr.open_array(folder / "volume.zarr/0")[..., first : stop + HALO]
    return sliding_window(voxels, folder)[..., start - first : stop - first]


def write_labels(foreground, folder):
    labels, count = label(foreground, return_num=True, connectivity=1)
    zarr.create_array(folder / "monai.zarr", data=labels.astype(np.uint32), chunks=(128,) * 3, overwrite=True)
    return count


def monai_on_threads(folder):
    return write_labels(slab_foreground(folder, 0, SHAPE[-1]), folder)


def monai_on_processes(folder, client):
    """A slab for each worker, which takes no more windows than the whole volume does."""
    edges = np.linspace(0, SHAPE[-1], WORKERS + 1, dtype=int).tolist()
    slabs = client.map(slab_foreground, [folder] * WORKERS, edges[:-1], edges[1:], pure=False)
    return write_labels(np.concatenate(client.gather(slabs), axis=-1), folder)


class Timing(NamedTuple):
    seconds: float
    outside_model: float
    objects: int


def main():
    share_allocator()
    with scratch() as folder:
        stage = prepare(folder, SHAPE, SOMAS)[0].stages[-1]
        detector = dataclasses.replace(stage.detector, target=Timed, args={"log": str(folder / "log")})
        cascade = cd.Cascade([dataclasses.replace(stage, detector=detector, min_size=0)], connectivity=1)

        def measure(name, action, processes=WORKERS):
            (folder / "log").write_text("")
            seconds, objects = timed(action)
            outside = seconds - np.loadtxt(folder / "log").sum() / processes
            report(name, f"{seconds:.1f} s, {outside:.1f} s outside the model, {objects} objects")
            return Timing(seconds, outside, objects)

        def ours(**options):
            result = cd.run(cascade, folder / "volume.zarr", folder / "out", overwrite=True, progress=False, **options)
            return result.summary["objects"]

        measure("ours, with the start of the cluster and of torch", lambda: ours(workers=WORKERS))
        torch.set_num_threads(WORKERS)
        warm_up(folder)
        threaded = measure(f"MONAI and scikit-image, on {WORKERS} threads", lambda: monai_on_threads(folder), 1)
        with warm_client() as client:
            client.run(warm_up, folder)
            ours(client=client, region="z=0:64,y=0:64,x=0:256")
            warm = measure("ours, on a running cluster", lambda: ours(client=client))
            by_dask = measure("map_overlap and dask-image, on that cluster", lambda: overlapped(folder))
            by_monai = measure("MONAI and scikit-image, on that cluster", lambda: monai_on_processes(folder, client))
    peers = {"map_overlap and dask-image": by_dask, "MONAI and scikit-image": min(threaded, by_monai)}
    for name, theirs in peers.items():
        overall = warm.seconds / theirs.seconds
        outside = warm.outside_model / theirs.outside_model
        same = warm.objects == theirs.objects
        speed_up(f"Dense: {name}", 1 / overall, 1)
        figure = f"{overall:.2f} of the time, {outside:.2f} of the time outside the model; the same count: {same}"
        report(f"against {name}, at its fastest", figure, "under 1; 0.5", same and overall < 1 and outside <= 0.5)
