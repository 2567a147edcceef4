"""A dense run from Zarr to Zarr beside the usual ways to do one, with the same network, context and precision.

Every side has the same allocator settings, memory layout and number of cores, and a network that has run before.
"""

import dataclasses
import functools
from pathlib import Path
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
from benchmarks.models import HALO, bare_seconds, loaded, prepare
from cascade_dask.demo.unet import UNet

SHAPE, BLOCK, SOMAS = (256, 512, 512), 64, 20
TARGETS = {"float32": 1.5, "bfloat16": 3}
"""How many times as fast as MONAI in float32."""


class Peer(NamedTuple):
    """How a peer runs the network. With two windows in a batch, torch picks faster kernels for the small layers."""

    folder: Path
    batch: int = 1
    half: torch.dtype | None = None


@functools.cache
def network_of(folder):
    return loaded(UNet(), folder)


def predict(values, peer):
    with torch.inference_mode(), torch.autocast("cpu", peer.half, enabled=peer.half is not None):
        return network_of(peer.folder)(((values - 200) / 200).to(memory_format=torch.channels_last_3d)).float()


def warm_up(peer):
    sliding_window(np.zeros((BLOCK + 2 * HALO, BLOCK + 2 * HALO, 2 * BLOCK + 2 * HALO)), peer)


def overlapped(peer):
    def foreground(block):
        return predict(torch.from_numpy(block.astype(np.float32))[None, None], peer)[0, 0].numpy() > 0

    image = da.from_zarr(peer.folder / "volume.zarr/0")
    mask = image.map_overlap(foreground, depth=HALO, boundary="none", meta=np.empty((0, 0, 0), bool))
    # dask-image is far faster on a few large chunks, and would run the network several times on a lazy mask.
    wait(mask := mask.rechunk(256).persist())
    wait(labels := dask_image.ndmeasure.label(mask)[0].persist())
    labels.to_zarr(peer.folder / "dask.zarr")
    return int(labels.max())


@torch.inference_mode()
def sliding_window(voxels, peer):
    values = torch.from_numpy(voxels.astype(np.float32))[None, None]
    side = BLOCK + 2 * HALO
    network = functools.partial(predict, peer=peer)
    return sliding_window_inference(values, side, peer.batch, network, overlap=2 * HALO / side)[0, 0].numpy() > 0


def slab_foreground(peer, start, stop):
    """The foreground from `start` to `stop` of the last axis, seen with its halo."""
    first = max(start - HALO, 0)
    voxels = zarr.open_array(peer.folder / "volume.zarr/0")[..., first : stop + HALO]
    return sliding_window(voxels, peer)[..., start - first : stop - first]


def write_labels(foreground, folder):
    labels, count = label(foreground, return_num=True, connectivity=1)
    zarr.create_array(folder / "monai.zarr", data=labels.astype(np.uint32), chunks=(128,) * 3, overwrite=True)
    return count


def monai_on_threads(peer):
    return write_labels(slab_foreground(peer, 0, SHAPE[-1]), peer.folder)


def monai_on_processes(peer, client):
    """A slab for each worker, which takes no more windows than the whole volume does."""
    edges = np.linspace(0, SHAPE[-1], WORKERS + 1, dtype=int).tolist()
    slabs = client.map(slab_foreground, [peer] * WORKERS, edges[:-1], edges[1:], pure=False)
    return write_labels(np.concatenate(client.gather(slabs), axis=-1), peer.folder)


class Timing(NamedTuple):
    seconds: float
    objects: int


def measure(name, action, *args, **options):
    timing = Timing(*timed(lambda: action(*args, **options)))
    report(name, f"{timing.seconds:.1f} s, {timing.objects} objects")
    return timing


def ours(stage, folder, precision, **options):
    stage = dataclasses.replace(stage, detector=dataclasses.replace(stage.detector, precision=precision), min_size=0)
    cascade = cd.Cascade([stage], connectivity=1)
    return cd.run(cascade, folder / "volume.zarr", folder / precision, overwrite=True, progress=False, **options).count


def compare(name, own, theirs, target):
    ratio = theirs.seconds / own.seconds
    same = own.objects == theirs.objects
    speed_up(f"Dense: {name}", ratio, target)
    report(name, f"{ratio:.2f}× as fast; the same count: {same}", f"{target}×", same and ratio >= target)


def main():
    share_allocator()
    with scratch() as folder:
        stage = prepare(folder, SHAPE, SOMAS)[0].stages[-1]
        measure("ours, with the start of the cluster and of torch", ours, stage, folder, "float32", workers=WORKERS)
        torch.set_num_threads(WORKERS)
        warm_up(Peer(folder, 2))
        monai = [measure(f"MONAI and scikit-image, on {WORKERS} threads", monai_on_threads, Peer(folder, 2))]
        with warm_client() as client:
            for batch in (1, 2):
                client.run(warm_up, Peer(folder, batch))
                monai.append(
                    measure(f"MONAI on a cluster, batches of {batch}", monai_on_processes, Peer(folder, batch), client)
                )
            by_dask = measure("map_overlap and dask-image, on that cluster", overlapped, Peer(folder))
            client.run(warm_up, halved := Peer(folder, 2, torch.bfloat16))
            monai_halved = measure("MONAI on that cluster, in bfloat16", monai_on_processes, halved, client)
            own = {}
            for precision in TARGETS:
                ours(stage, folder, precision, client=client, region="z=0:64,y=0:64,x=0:256")
                own[precision] = measure(
                    f"ours on that cluster, in {precision}", ours, stage, folder, precision, client=client
                )
        exact, rounded = (cd.open_result(folder / precision) for precision in TARGETS)
        changed = int(((exact.labels > 0) != (rounded.labels > 0)).sum())
        used = rounded.summary["stages"][0]["precision"]
        report(f"voxels that {used} changes", f"{changed:,} of {exact.objects['voxels'].sum():,}")
        for precision, half in zip(TARGETS, (None, torch.bfloat16), strict=True):
            report(f"the network alone, in {precision}", f"{bare_seconds(folder, SHAPE, BLOCK, half):.1f} s")
    for precision, target in TARGETS.items():
        compare(f"{precision}, against MONAI in float32", own[precision], min(monai), target)
    compare("bfloat16, against MONAI in bfloat16", own["bfloat16"], monai_halved, 1.5)
    compare("float32, against map_overlap and dask-image", own["float32"], by_dask, 1.5)
