"""A dense run from Zarr to Zarr beside the usual ways to do one, with the same network, context and precision."""

import dataclasses
import functools

import dask.array as da
import dask_image.ndmeasure
import numpy as np
import torch
import zarr
from distributed import wait
from monai.inferers import sliding_window_inference
from skimage.measure import label

import cascade_dask as cd
from benchmarks.common import WORKERS, report, scratch, speed_up, timed, warm_client
from benchmarks.models import HALO, Timed, loaded, prepare

SHAPE, BLOCK = (256, 512, 512), 64


@functools.cache
def network_of(folder):
    return loaded(Timed(folder / "log"), folder)


def predict(values, folder):
    with torch.inference_mode():
        return network_of(folder)(((values - 200) / 200).to(memory_format=torch.channels_last_3d))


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
def sliding(folder):
    torch.set_num_threads(WORKERS)
    values = torch.from_numpy(zarr.open_array(folder / "volume.zarr/0")[...].astype(np.float32))[None, None]
    side = BLOCK + 2 * HALO
    logits = sliding_window_inference(values, side, 1, lambda part: predict(part, folder), overlap=2 * HALO / side)
    labels, count = label(logits[0, 0].numpy() > 0, return_num=True, connectivity=1)
    zarr.create_array(folder / "monai.zarr", data=labels.astype(np.uint32), chunks=(128,) * 3)
    return count


def main():
    with scratch() as folder:
        stage = prepare(folder, SHAPE, 20)[0].stages[-1]
        detector = dataclasses.replace(stage.detector, target=Timed, args={"log": str(folder / "log")})
        cascade = cd.Cascade([dataclasses.replace(stage, detector=detector, min_size=0)], connectivity=1)

        def measure(name, action, parallel):
            (folder / "log").write_text("")
            seconds, objects = timed(action)
            outside = seconds - np.loadtxt(folder / "log").sum() / parallel
            report(name, f"{seconds:.1f} s, {outside:.1f} s outside the model, {objects} objects")
            return np.array([seconds, outside])

        def ours(**options):
            result = cd.run(cascade, folder / "volume.zarr", folder / "out", overwrite=True, progress=False, **options)
            return result.summary["objects"]

        with warm_client() as client:
            # The peers are timed with their libraries loaded, and so are we here.
            client.run(network_of, folder)
            ours(client=client, region="z=0:64,y=0:64,x=0:256")
            warm = measure("ours, on a running cluster", lambda: ours(client=client), WORKERS)
            peers = {
                "map_overlap and dask-image": measure("map_overlap and dask-image", lambda: overlapped(folder), WORKERS)
            }
        peers["MONAI and scikit-image"] = measure("MONAI and scikit-image", lambda: sliding(folder), 1)
        measure("ours, with the start of the cluster and of torch", lambda: ours(workers=WORKERS), WORKERS)
    for name, theirs in peers.items():
        overall, outside = warm / theirs
        speed_up(f"Dense: {name}", 1 / overall, 1)
        figure = f"{overall:.2f} of the time, {outside:.2f} of the time outside the model"
        report(f"against {name}", figure, "under 1; 0.5", overall < 1 and outside <= 0.5)
