"""Torch modules and exported programs as detectors, on the CPU and, marked `gpu`, on CUDA."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs, reference, state
from networks import UNet, Watched, gap, seeded, whole
from safetensors.torch import save_file
from scipy.special import expit, softmax

import cascade_dask as cd
from cascade_dask.detectors import Torch
from cascade_dask.detectors.torch.network import reduced_precision
from cascade_dask.errors import InputError

SCALED = {"normalize": {"mean": 800, "std": 300}}
RAW = {**SCALED, "activation": "none", "precision": "float32"}
IMAGE = blobs((96, 120))
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def matches(run, detector, image, scores, device="cpu", is_sent=False, **options):
    """`is_sent` runs on workers, for a test in which the form of the network's pickle matters."""
    where = {} if is_sent else {"workers": 0}
    result = run([cd.Stage(detector, 0, gap(scores), **options)], image, device=device, **where)
    np.testing.assert_array_equal(result.labels, reference(scores, gap(scores)))
    assert not result.summary["warnings"]
    return result.summary["stages"][0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shape", "depth"), [((400,), 3), ((96, 120), 3), ((16, 40, 32), 1)])
def test_halo_and_stride_are_found_and_leave_no_seam(run, shape, depth, device):
    network, image = seeded(UNet, len(shape), depth), blobs(shape)
    scores = whole(network, image[None])[0]
    stage = matches(run, Torch(network.train(), **RAW), image, scores, device, is_sent=True, block=20)
    assert stage["align"] == [2**depth] * len(shape)
    assert max(stage["halo"]) <= 2 ** (depth + 2)
    assert network.training


def test_an_image_off_the_stride_is_padded_at_the_edge(run):
    network, image = seeded(UNet), blobs((45, 70))
    scores = whole(network, np.pad(image, [(0, 3), (0, 2)], "edge")[None])[0, :45, :70]
    matches(run, Torch(network, **RAW), image, scores, block=16, halo=13)


@pytest.mark.parametrize("device", DEVICES)
def test_a_2d_network_with_classes_runs_over_a_stack_with_channels(run, device):
    network = seeded(UNet, inputs=2, outputs=3)
    image = np.stack([blobs((5, 48, 64), seed) for seed in (0, 1)])
    scores = np.stack([softmax(whole(network, image[:, z]), 0)[2] for z in range(5)])
    detector = Torch(network, **{**RAW, "activation": "softmax"}, label=2)
    matches(run, detector, cd.open_image(image, axes="czyx"), scores, device, block=(2, 32, 32))


def test_a_network_may_return_less_than_it_takes(run):
    network = seeded(lambda: torch.nn.Sequential(torch.nn.Conv2d(1, 3, 5), torch.nn.Tanh(), torch.nn.Conv2d(3, 1, 3)))
    stage = matches(run, Torch(network, **RAW), IMAGE, whole(network, np.pad(IMAGE, 3, "edge")[None])[0], block=25)
    assert stage["halo"] == [3, 3]


def test_an_unpadded_u_net(run):
    network = seeded(UNet, padding=0)
    scores = whole(network, np.pad(IMAGE, [(10, 168), (10, 168)], "edge")[None])[0, :96, :120]
    matches(run, Torch(network, **RAW), IMAGE, scores, block=32)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("free", [False, True])
def test_exported_programs_with_fixed_or_free_sizes(run, tmp_path, free, device):
    network, auto = seeded(UNet).eval(), torch.export.Dim.AUTO
    shapes = ({0: auto, 2: auto, 3: auto},) if free else None
    program = torch.export.export(network, (torch.zeros(2, 1, 64, 80),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "net.pt2")
    detector = Torch(program, **RAW) if free else Torch(path=tmp_path / "net.pt2", **RAW)
    matches(run, detector, IMAGE, whole(network, IMAGE[None])[0], device, is_sent=True, block=32 if free else None)
    if not free:
        with pytest.raises(InputError, match="takes inputs of 64 voxels"):
            run([cd.Stage(detector, block=64)], IMAGE)


def test_a_program_exported_in_training_mode_is_refused(run):
    with pytest.raises(InputError, match="training mode"):
        run([cd.Stage(torch.export.export(seeded(UNet), (torch.zeros(2, 1, 32, 32),)))], IMAGE)


@pytest.mark.parametrize("form", ["w.safetensors", "w.pt", "w.ckpt"])
def test_a_class_and_its_weights(run, tmp_path, form):
    network = seeded(UNet, depth=1)
    weights = network.state_dict()
    if form == "w.ckpt":
        weights = {"epoch": 3, "state_dict": {f"model.{key}": value for key, value in weights.items()}}
    (save_file if form == "w.safetensors" else torch.save)(weights, tmp_path / form)
    detector = Torch("networks:UNet", {"depth": 1}, tmp_path / form, **SCALED, activation="sigmoid")
    matches(run, detector, IMAGE, expit(whole(network, IMAGE[None])[0]), is_sent=True, block=64)


def test_weights_are_never_unpickled(run, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "w.pt").write_bytes(pickle.dumps(Trap(), 2))
    for detector in (Torch(UNet, path=tmp_path / "w.pt"), Torch(path=tmp_path / "w.pt")):
        with pytest.raises(InputError, match=r"w\.pt"):
            run([cd.Stage(detector)], IMAGE)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("detector", "message"),
    [
        (torch.nn.Identity(), "outside 0 to 1. Set activation"),
        (Torch(UNet(outputs=2), activation="softmax"), "Set label"),
        (Torch(UNet(), activation="softmax"), "softmax over one channel"),
        (Torch(UNet(inputs=3), activation="sigmoid"), r"fails on an input of 1 channel\(s\)"),
        (Torch(UNet(ndim=3), activation="sigmoid"), "takes 3 spatial axes"),
        (Torch(UNet, activation="sigmoid"), "random weights"),
        (Torch(UNet(), normalize="percentile"), "normalize 'percentile' is unknown"),
        (Torch(UNet(), normalize={"mean": [1, 2], "std": 1}), "has 2 entries"),
    ],
)
def test_mistakes_are_named(run, detector, message):
    with pytest.raises(InputError, match=message):
        run([cd.Stage(detector)], IMAGE, workers=0)


def normalised(norm, width=4):
    layers = torch.nn.Conv2d(1, width, 3, padding=1), norm(width), torch.nn.ReLU(), torch.nn.Conv2d(width, 1, 1)
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("norm", [torch.nn.InstanceNorm2d, lambda width: torch.nn.GroupNorm(2, width)])
def test_a_network_that_normalises_its_input_runs_whole(run, norm):
    network, image = seeded(normalised, norm), blobs((97, 121))
    stage = matches(run, Torch(network, **RAW), image, whole(network, image[None])[0], block=48)
    assert (stage["block"], stage["seam_error"]) == ([97, 121], 0)


def test_a_wider_network_is_given_less_at_once():
    image = np.zeros((1500, 1500), np.uint16)
    narrow, wide = (Torch(seeded(normalised, torch.nn.InstanceNorm2d, width), **RAW) for width in (2, 64))
    assert cd.plan(cd.Cascade([cd.Stage(narrow)]), image).stages[0].block == image.shape
    with pytest.raises(InputError, match=r"limit of 2,097,152 voxels.*both block and halo"):
        cd.plan(cd.Cascade([cd.Stage(wide)]), image)


def test_a_fixed_tile_that_normalises_needs_a_stated_grid(run):
    network = seeded(normalised, lambda width: torch.nn.GroupNorm(2, width)).eval()
    detector = Torch(torch.export.export(network, (torch.zeros(1, 1, 48, 40),)), **RAW)
    with pytest.raises(InputError, match=r"block = \[48, 40\] and halo = 0"):
        run([cd.Stage(detector)], IMAGE)
    scores = np.block([[whole(network, tile[None])[0] for tile in np.hsplit(row, 3)] for row in np.vsplit(IMAGE, 2)])
    with pytest.warns(cd.CascadeWarning, match="belongs to the block and halo"):
        result = run([cd.Stage(detector, 0, gap(scores), block=(48, 40), halo=0)], IMAGE)
    np.testing.assert_array_equal(result.labels, reference(scores, gap(scores)))


@pytest.mark.parametrize("device", DEVICES)
def test_one_load_a_worker_and_smaller_batches_after_running_out_of_memory(run, device):
    state.batches, state.room = [], 3
    image = blobs((256, 256))
    result = run([cd.Stage(Torch(Watched(), activation="none"), 0, 1000, block=8)], image, device=device)
    np.testing.assert_array_equal(result.labels, reference(image, 1000))
    modules, sizes, dtypes, devices = map(list, zip(*state.batches, strict=True))
    assert len(set(modules)) <= 2
    assert 1 <= sum(size > 3 for size in sizes) <= 12
    assert sum(size in (2, 3) for size in sizes) > 200
    assert (set(dtypes), set(devices)) == ({torch.float32}, {device})


def test_raw_16_bit_intensities_are_never_put_in_half_precision_unasked():
    assert reduced_precision("auto", False, np.dtype("uint16")) is None
    assert reduced_precision("auto", True, np.dtype("uint16")) is torch.float16
    assert reduced_precision("float32", True, np.dtype("uint8")) is None


@pytest.mark.parametrize("precision", [pytest.param(name, marks=needs_gpu) for name in ("auto", "bfloat16")])
def test_local_gpus_are_used_unasked_in_reduced_precision(run, precision):
    network = seeded(UNet)
    scores = expit(whole(network, IMAGE[None])[0])
    detector = Torch(network.cuda(), **SCALED, activation="sigmoid", precision=precision)
    found = run([cd.Stage(detector, 0, gap(scores), block=32)], IMAGE, client=None).labels.compute() > 0
    assert np.abs(scores - gap(scores))[found != (scores > gap(scores))].max(initial=0) < 0.02
