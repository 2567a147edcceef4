"""The SSD's speed and suppression beside torchvision's, merging a million boxes, and the cost of `split`."""

import contextlib
import time
from unittest import mock

import numpy as np
import torch
import zarr
from scipy import ndimage
from torchvision.models.detection import ssd300_vgg16
from torchvision.ops import nms

import cascade_dask as cd
from benchmarks.common import median_time, report, scratch, share_allocator, speed_up, warm_client
from cascade_dask.detectors.base import Patch, View
from cascade_dask.engine import driver
from cascade_dask.engine.merge.tree import MergedStage
from cascade_dask.geometry import Box
from cascade_dask.geometry.overlap import survivors

PITCH, SIDE = 24, 20


def untrained(folder, backbone, channels):
    """A model of one step, which sees frames at full size. Weights do not change what a network costs."""
    mask = np.kron(np.eye(2), np.ones((16, 16))).astype(np.uint8)
    options = {"backbone": backbone, "steps": 1, "scales": "paper", "holdout": 0, "pretrained": False}
    image = np.stack([mask] * channels)
    return cd.train("ssd", image, mask, folder / backbone, axes="cyx", progress=False, **options).cascade.stages[0]


def frames_a_second(detector, frames, threshold):
    """From stored values of (frames, channels, y, x) to suppressed boxes."""
    image = cd.open_image(frames[0], axes="cyx")
    scorer = detector.load(View(image, image.levels[0], image.channel_indices(None), cd.open_image), "cpu")
    patches = [Patch(frame, Box.of(frame.shape[1:]), frame.shape[1:]) for frame in frames]
    list(scorer.boxes(patches[:2], threshold))
    return len(frames) / median_time(lambda: list(scorer.boxes(patches, threshold)))


@torch.inference_mode()
def peer_frames_a_second(frames):
    """With one class, in its fastest layout and batching, and with no box to suppress."""
    peer = ssd300_vgg16(weights_backbone=None, num_classes=2, score_thresh=1.0).eval()
    peer.to(memory_format=torch.channels_last)
    peer([torch.zeros(3, 300, 300)])
    pictures = torch.from_numpy(frames)
    singly = median_time(lambda: [peer([picture / 255]) for picture in pictures])
    batched = median_time(lambda: peer(list(pictures / 255)))
    return len(frames) / min(singly, batched)


def network(folder):
    frames = np.random.default_rng(0).integers(256, size=(20, 3, 300, 300), dtype=np.uint8)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    theirs = peer_frames_a_second(frames[:2])
    light = frames_a_second(untrained(folder, "resnet18", 3).detector, frames, 0.4)
    papers = frames_a_second(untrained(folder, "vgg16", 3).detector, frames[:2], 0.4)
    torch.set_num_threads(before)
    report("torchvision's ssd300_vgg16, 300 × 300, float32, one thread", f"{theirs:.1f} frames/s")
    report(
        "ours on ResNet-18, a lighter network",
        f"{light:.1f} frames/s, {light / theirs:.1f}×",
        "4×",
        light >= 4 * theirs,
    )
    speed_up("SSD on ResNet-18: torchvision's on VGG-16", light / theirs, 4)
    report("ours on the paper's VGG-16, a like network", f"{papers:.1f} frames/s, {papers / theirs:.2f}×")


def suppression():
    rng = np.random.default_rng(0)
    lo = rng.uniform(0, 1000, (30_000, 2))
    boxes, scores = np.c_[lo, lo + rng.uniform(15, 60, lo.shape)], rng.random(len(lo))
    kept = survivors(boxes, scores, 0.5)
    ours = median_time(lambda: survivors(boxes, scores, 0.5))
    tensors = torch.tensor(boxes), torch.tensor(scores)
    wanted = nms(*tensors, 0.5)
    theirs = median_time(lambda: nms(*tensors, 0.5))
    same = kept.tolist() == wanted.tolist()
    figure = f"{ours * 1000:.0f} ms; torchvision {theirs:.2f} s; the same {len(kept):,} survive: {same}"
    report("suppressing 30,000 crowded boxes", figure, "under 1 s, the same boxes", same and ours < 1)


def lattice(block):
    """Boxes on a lattice that every block border cuts through."""
    lo = np.indices(-(-np.array(block.shape) // PITCH) + 1).reshape(2, -1).T * PITCH - SIDE // 2
    return np.c_[lo, lo + SIDE, np.ones(len(lo))]


@contextlib.contextmanager
def clocked(seconds, owner, name):
    """Note the time that the driver waits in a function of a module or a class."""

    def wrapped(method):
        def call(*args):
            started = time.perf_counter()
            try:
                return method(*args)
            finally:
                seconds.append(time.perf_counter() - started)

        return call

    with mock.patch.object(owner, name, wrapped(getattr(owner, name))):
        yield


def merging(folder, client):
    stage = cd.Stage(cd.detectors.Boxes(lattice), block=20 * PITCH, halo=PITCH)
    each = {}
    for across in (200, 500, 1000, 2000):
        path, merge, write = folder / f"{across}.zarr", [], []
        zarr.create_array(path, shape=((across - 1) * PITCH,) * 2, dtype="uint8", chunks=(1920, 1920))
        with (
            clocked(merge, driver, "merge_objects"),
            clocked(merge, MergedStage, "write_table"),
            clocked(write, MergedStage, "write"),
        ):
            summary = cd.run(cd.Cascade([stage]), path, folder / f"out-{across}", client=client, progress=False).summary
        each[across] = sum(merge) / across**2
        figure = (
            f"{summary['objects']:,} reported; merged and tabled in {sum(merge):.2f} s, "
            f"labels {write[0] - merge[1]:.1f} s, the whole run {summary['seconds']:.1f} s"
        )
        if across > 200:  # The first run starts Numba in the workers.
            target = ("10 s", sum(merge) <= 10 and summary["objects"] == 10**6) if across == 1000 else ()
            report(f"{across**2:,} boxes", figure, *target)
    report(
        "time for each box at 4 million, over that at 1",
        f"{each[2000] / each[1000]:.2f}×",
        "linear",
        each[2000] < 1.3 * each[1000],
    )


def splitting(folder, client):
    """Somas of diameter 12 at random places, none nearer to another than 9."""
    rng, shape = np.random.default_rng(0), (128, 384, 384)
    centres = rng.integers(7, np.subtract(shape, 7), (2500, 3))
    centres = centres[survivors(np.c_[centres, centres + 9].astype(float), rng.random(len(centres)), 0)]
    empty = np.ones(shape, bool)
    empty[*centres.T] = False
    volume = (ndimage.distance_transform_edt(empty) <= 6).astype(np.uint8)
    np.save(folder / "somas.npy", volume)
    for split in (None, 12):
        cascade = cd.Cascade([cd.Stage(cd.detectors.Intensity(), split=split)])
        result = cd.run(cascade, folder / "somas.npy", folder / f"split-{split}", client=client, progress=False)
        apart = len(np.unique(result.labels.compute(scheduler="sync")[*centres.T]))
        figure = (
            f"{len(result.objects):,} objects, recall {apart / len(centres):.3f}, {result.summary['seconds']:.1f} s"
        )
        report(f"{len(centres):,} somas {'with' if split else 'without'} split", figure)


def main():
    share_allocator()
    with scratch() as folder:
        network(folder)
        suppression()
        with warm_client() as client:
            merging(folder, client)
            splitting(folder, client)
