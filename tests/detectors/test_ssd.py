"""The SSD is the paper's, learns, and resumes."""

import math

import numpy as np
import pytest
import torch
from cells import ellipses, write_frames
from helpers import cli
from safetensors.numpy import load_file
from torchvision import models
from torchvision.ops import box_iou

import cascade_dask as cd
from cascade_dask.detectors.ssd.default_boxes import SCALES, corners, decode, default_boxes, encode
from cascade_dask.detectors.ssd.network import SsdNetwork
from cascade_dask.errors import InputError, RunError
from cascade_dask.training.ssd import train
from cascade_dask.training.ssd.crops import Crops
from cascade_dask.training.ssd.frames import read_frames
from cascade_dask.training.ssd.loss import coverage, fitted_scales, loss, match
from cascade_dask.training.ssd.trainer import SsdTrainer

QUICK = {"pretrained": False, "progress": False}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("backbone", ["vgg16", "resnet18"])
def test_a_frame_of_300_has_the_papers_maps_and_boxes(backbone):
    with torch.device("meta"):
        network, frame = SsdNetwork(backbone, 3), torch.empty(2, 3, 300, 300)
        assert [map_.shape[2:] for map_ in network.backbone(frame)] == [(38, 38), (19, 19)]
        assert network(frame).shape == (2, 12_274, 5)
        assert network(torch.empty(2, 3, 33, 71)).shape[1] == len(default_boxes(SCALES, (33, 71)))


def test_default_boxes_follow_the_paper():
    boxes = default_boxes(SCALES, (300, 300)).numpy()
    fine, coarse = boxes[: 38 * 38 * 6].reshape(38, 38, 6, 4), boxes[38 * 38 * 6 :].reshape(19, 19, 10, 4)
    assert (fine[2, 5, :, :2] == [20, 44]).all() and (coarse[2, 5, :, :2] == [40, 88]).all()
    for sizes, ratios, scale, larger in ((fine, [2, 3], 0.07, 0.15), (coarse, [2, 3, 4, 5], 0.15, 0.33)):
        height, width = sizes[0, 0, :, 2:].T / 300
        np.testing.assert_allclose(width / height, [1, *ratios, *(1 / np.array(ratios)), 1], 1e-5)
        np.testing.assert_allclose(height * width, [scale**2] * (len(height) - 1) + [scale * larger], 1e-5)


def test_imagenet_weights_reach_every_block():
    weights = {name: torch.full_like(t, 0.5) for name, t in models.resnet18().state_dict().items()}
    network = SsdNetwork("resnet18", 1)
    network.transfer(weights)
    assert (network.backbone.conv1.weight == 1.5).all() and (network.backbone.layer3[1].conv2.weight == 0.5).all()
    with torch.device("meta"):
        shapes = {f"features.{name}": t.shape for name, t in models.vgg16().features.state_dict().items()}
    shapes |= {"pre_logits.fc1.weight": (4096, 512, 7, 7), "pre_logits.fc2.weight": (4096, 4096, 1, 1)}
    shapes |= {"pre_logits.fc1.bias": (4096,), "pre_logits.fc2.bias": (4096,), "head.fc.bias": (1000,)}
    network = SsdNetwork("vgg16", 3)
    network.transfer({name: torch.tensor(0.5).expand(shape) for name, shape in shapes.items()})
    assert [name for name, t in network.backbone.named_parameters() if (t != 0.5).any()] == ["length"]


def test_matching_and_encoding():
    defaults = default_boxes(SCALES, (96, 96))
    boxes = torch.tensor([[10.0, 10, 32, 34], [14, 12, 36, 36], [70, 2, 72, 94]])
    labels, offsets = match(boxes, torch.tensor([[50.0, 50, 70, 70]]), defaults)
    best, box = box_iou(boxes, corners(defaults)).max(0)
    assert (labels[best > 0.45] == 1).all() and ((labels == 1) & (best <= 0.45)).sum() == 1 and (labels == -1).any()
    torch.testing.assert_close(decode(offsets, defaults)[labels == 1], boxes[box[labels == 1]], atol=1e-4, rtol=0)
    assert set(box[labels == 1].tolist()) == {0, 1, 2}
    found = encode(torch.tensor([[0.0, 0, 10, 40]]), torch.tensor([[4.0, 10, 20, 20]]))
    torch.testing.assert_close(found, torch.tensor([[0.05 / 0.1, 0.5 / 0.1, math.log(0.5) / 0.2, math.log(2) / 0.2]]))


def test_the_loss_is_the_papers_with_three_hard_negatives_for_each_match():
    rng = np.random.default_rng(0)
    output, offsets = rng.normal(0, 2, (2, 100, 5)), rng.normal(0, 1, (2, 100, 4))
    labels = rng.choice([-1, 0, 1], (2, 100), p=[0.1, 0.84, 0.06])
    p, count = 1 / (1 + np.exp(-output[..., 4])), (labels == 1).sum()
    z = np.abs(output[..., :4] - offsets)[labels == 1]
    objectness = -np.log(p[labels == 1]).sum() - np.log(1 - np.sort(p[labels == 0])[-3 * count :]).sum()
    wanted = (objectness + np.where(z < 1, z**2 / 2, z - 0.5).sum()) / count
    assert loss(*map(torch.tensor, (output, labels, offsets))).item() == pytest.approx(wanted)
    assert 0 < loss(*map(torch.tensor, (output, 0 * labels, offsets))).item() < math.inf


def test_fitted_scales_cover_the_cells_that_the_papers_miss():
    sizes = np.random.default_rng(0).lognormal(0, 0.1, (60, 2)) * np.repeat([[8, 8], [14, 70], [30, 30]], 20, axis=0)
    assert (coverage(SCALES, sizes) > 0.45).mean() < 0.7
    assert (coverage(fitted_scales(sizes), sizes) > 0.45).all()


@pytest.mark.parametrize("shrink", [1, 2])
def test_boxes_follow_their_cell_through_every_crop(shrink):
    y, x = np.indices((120, 150))
    mask = ((np.abs(y - x + 20) < 10) & (np.abs(y - 60) < 25)).astype(np.uint8)
    crops, rng, checked = Crops(read_frames(mask, mask, 0, None, {}).frames, 96, shrink), np.random.default_rng(0), 0
    for crop in (crops.draw(rng) for _ in range(30)):
        if len(crop.boxes):
            bright = torch.nonzero(crop.pixels[0] > (crop.pixels.max() + crop.pixels.min()) / 2)
            assert box_iou(torch.cat([bright.amin(0), bright.amax(0) + 1])[None], crop.boxes) > 0.7
            checked += 1
    assert checked > 15


def test_a_stopped_training_resumes_to_the_same_model(tmp_path, monkeypatch):
    stack = np.stack([ellipses((32, 32), count, seed) for seed, count in enumerate([3, 0, 3])])
    monkeypatch.setattr(train, "CHECKPOINT_STEPS", 2)
    cd.train("ssd", stack, stack, tmp_path / "whole", steps=4, **QUICK)
    learn, steps = SsdTrainer._learn, []

    def failing_once(self, *batch):
        steps.append(self.step)
        if steps == [0, 1, 2, 3]:
            raise MemoryError
        return learn(self, *batch)

    monkeypatch.setattr(SsdTrainer, "_learn", failing_once)
    with pytest.raises(RunError):
        cd.train("ssd", stack, stack, tmp_path / "out", steps=4, **QUICK)
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["checkpoint.safetensors"]
    with pytest.raises(InputError, match="differs in its steps: 4, not 5"):
        cd.train("ssd", stack, stack, tmp_path / "out", steps=5, **QUICK)
    with pytest.raises(InputError, match="differs in its frames and labels"):
        cd.train("ssd", stack + 1, stack, tmp_path / "out", steps=4, **QUICK)
    trained = cd.train("ssd", stack, stack, tmp_path / "out", steps=4, **QUICK)
    assert steps == [0, 1, 2, 3, 2, 3] and [item["step"] for item in trained.report["history"]] == [2, 4]
    np.testing.assert_equal(*(load_file(tmp_path / name / "level-0.safetensors") for name in ("out", "whole")))
    assert not (tmp_path / "out/checkpoint.safetensors").exists()
    with pytest.raises(InputError, match="holds an earlier training"):
        cd.train("ssd", stack, stack, tmp_path / "out", steps=4, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "vgg"}, "Did you mean 'vgg16'"),
        ({"scales": [0.3, 0.1, 0.2]}, "three rising numbers"),
        ({"trees": 5}, "trees is not an option"),
        ({"levels": [2, 0]}, "trained at one"),
        ({}, "no cell to train on"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, options, message):
    blank = np.zeros((32, 32), np.uint8)
    with pytest.raises(InputError, match=message):
        cd.train("ssd", blank, blank, tmp_path / "out", **QUICK, **options)
    assert not list(tmp_path.iterdir())


def test_it_learns_and_its_recipe_runs_on_a_series(tmp_path, run):
    write_frames(tmp_path, [ellipses((48, 48), 5 * (seed != 3), seed, (5, 9)) for seed in range(24)])
    with (tmp_path / "boxes.csv").open("a") as table:
        table.write("cell8.png,7,7,7,20\n")
    done = cli("train", "ssd", "frames", "boxes.csv", "-o", "model", "--steps", 120, "--no-pretrained", cwd=tmp_path)
    assert done.returncode == 0 and "no area" in done.stderr and "average precision" in done.stdout
    write_frames(tmp_path / "new", [ellipses((150, 210), 70, seed, (5, 9)) for seed in (100, 101)])
    (stage,) = cd.load_cascade(tmp_path / "model/recipe.toml").stages
    assert (stage.threshold, stage.detector.suppress) == (0.4, 0.5)
    series = cd.open_image(tmp_path / "new/frames", axes="tyx")
    whole, tiled = run([stage], series), run([cd.Stage(stage.detector, block=64, halo=32)], series)
    assert tiled.summary["stages"][0]["blocks_run"] == 24 and tiled.summary["recipe"]["stage"][0]["threshold"] == 0.4
    scores = [cd.evaluate(whole, tmp_path / "new" / name) for name in ("masks", "boxes.csv", "coco.json", "voc")]
    assert len({(score.objects, score.average_precision) for score in scores}) == 1
    assert scores[0].objects.f1 > 0.8 and cd.evaluate(tiled, whole).objects.f1 > 0.95


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_gpu_trains_the_papers_network_and_agrees_with_the_cpu(tmp_path, run):
    stack = np.stack([ellipses((96, 96), 16, seed, (5, 9)) for seed in range(24)])
    frames = (stack > 0).astype(np.uint8)
    trained = cd.train("ssd", frames, stack, tmp_path / "model", backbone="vgg16", steps=600, **QUICK)
    on_gpu, on_cpu = (run(trained.cascade, frames, device=device) for device in ("cuda", "cpu"))
    assert cd.evaluate(on_gpu, stack).objects.f1 > 0.8 and cd.evaluate(on_gpu, on_cpu).objects.f1 > 0.98


@pytest.mark.parametrize(
    ("backbone", "layers"),
    [
        ("resnet18", {"conv1", "bn1", "layer1", "layer2", "layer3", "context", "narrow", "blend"}),
        ("vgg16", {"features", "block6", "block7", "length"}),
    ],
)
def test_layers_keep_the_names_that_saved_models_use(backbone, layers):
    with torch.device("meta"):
        network = SsdNetwork(backbone, 1)
    assert {name.split(".")[0] for name in network.state_dict()} == {"backbone", "heads"}
    assert {name.split(".")[0] for name in network.backbone.state_dict()} == layers
