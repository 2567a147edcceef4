"""The U-Net and HEST detectors, with random weights, against the same networks on the whole image."""

import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import blobs, reference
from torchvision.models.segmentation import deeplabv3_resnet50

import cascade_dask as cd
from cascade_dask.detectors import Tissue, UNet, architectures
from cascade_dask.detectors.base import Patch, View
from cascade_dask.detectors.model_file import Card, write_model
from cascade_dask.engine.window import padded
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box


def with_random_norms(module):
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1)
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.8, 1.5)
    return module.eval()


@pytest.mark.parametrize(
    ("encoder", "depth", "shape", "halo"),
    [("resnet18", 4, (21, 500), 144), ("resnet18", 3, (2, 170, 45), 72), ("resnet50", 2, (70, 90), 28)],
)
def test_a_unet_in_blocks_is_the_unet_on_the_whole_plane(run, tmp_path, encoder, depth, shape, halo):
    torch.manual_seed(0)
    module, stride, voxels = with_random_norms(architectures.unet(encoder, depth, 1, False)), 2**depth, blobs(shape)
    assert architectures.reach(module, 1, stride) == halo
    design = {"encoder": encoder, "depth": depth, "normalize": {"mean": [600], "std": [300]}}
    tensors = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    write_model(tmp_path / "unet", Card("unet", 1, "uint16", (1.0, 1.0), None, (halo, halo), design), tensors)
    planes, whole = voxels.reshape(-1, *shape[-2:]), Box.of(shape[-2:])
    filled = padded(planes, whole, whole.cells((stride,) * 2).scale((stride,) * 2))
    with torch.inference_mode():
        expected = (
            module((torch.tensor(filled[:, None] / 1).float() - 600) / 300).sigmoid()[:, 0, *whole.slices].numpy()
        )

    image = cd.open_image(voxels)
    scorer = UNet(tmp_path / "unet").load(View(image, image.levels[0], (0,), cd.open_image), "cpu")
    for block in whole.tiles((4 * stride,) * 2):
        core = block.cells((stride,) * 2).scale((stride,) * 2)
        read = core.grow((halo, halo))
        (scores,) = scorer.scores([Patch(padded(planes[:1], whole, read), read, whole.hi)], None)
        np.testing.assert_allclose(scores[block.within(core)], expected[0][block.slices], atol=2e-5)

    # In the widest gap between high scores, so that rounding moves no pixel across it.
    high = np.sort(expected, None)[-expected.size // 5 : -100]
    threshold = float(high[np.diff(high).argmax() :][:2].mean())
    result = run([cd.Stage(UNet(tmp_path / "unet"), threshold=threshold, block=(1, 100, 100)[-len(shape) :])], voxels)
    np.testing.assert_array_equal(result.labels, reference(expected.reshape(shape), threshold))


@pytest.fixture(scope="module")
def hest(tmp_path_factory):
    """A checkpoint laid out like HEST's: Lightning's wrapping, and an auxiliary head that is not used."""
    torch.manual_seed(0)
    module = with_random_norms(deeplabv3_resnet50(weights_backbone=None, num_classes=2, aux_loss=True))
    path = tmp_path_factory.mktemp("hest") / "deeplabv3_seg_v4.ckpt"
    torch.save(
        {"epoch": 3, "state_dict": {f"model.{name}": value for name, value in module.state_dict().items()}}, path
    )
    return module, path


def test_hest_from_the_hub_scores_a_tile_as_torchvision_does(hest, monkeypatch):
    module, path = hest
    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *names: asked.append(names) or path)
    voxels = np.random.default_rng(0).integers(0, 256, (3, 64, 64), np.uint8)
    image = cd.open_image(voxels, axes="cyx", voxel_size=2)
    scorer = Tissue(model="hest").load(View(image, image.levels[0], (0, 1, 2), cd.open_image), "cpu")
    values = (voxels.T / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.inference_mode():
        expected = module(torch.tensor(values.T[None]).float())["out"].softmax(1)[0, 1]
    np.testing.assert_allclose(
        next(scorer.scores([Patch(voxels, Box.of((64, 64)), (64, 64))], None)), expected, atol=1e-4
    )
    assert expected.std() > 1e-3
    assert asked == [("MahmoodLab/hest-tissue-seg", "deeplabv3_seg_v4.ckpt")]


def test_hest_from_a_path_runs_on_whole_tiles(run, hest):
    image = cd.open_image(np.full((3, 100, 300), 200, np.uint8), axes="cyx", voxel_size=1)
    result = run([cd.Stage(Tissue(model="hest", path=hest[1]), threshold=-1)], image)
    assert result.objects["voxels"].tolist() == [100 * 300]


def test_hest_refuses_another_scale_another_network_and_no_download(hest, tmp_path, monkeypatch):
    def refused(detector, pixel_um, message):
        image = cd.open_image(np.zeros((3, 64, 64), np.uint8), axes="cyx", voxel_size=pixel_um)
        with pytest.raises(InputError, match=message):
            cd.plan(cd.Cascade([cd.Stage(detector)]), image)

    refused(Tissue(model="hest", path=hest[1]), 0.25, "pixels of 1 to 2 µm, but this level's are 0.25")
    torch.save({"state_dict": {"model.weight": torch.zeros(1)}}, tmp_path / "other.ckpt")
    refused(Tissue(model="hest", path=tmp_path / "other.ckpt"), 1, "do not fit")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: open(tmp_path / "offline"))  # noqa: SIM115
    refused(Tissue(model="hest"), 1, "download it and give its path")
    with pytest.raises(InputError, match='Set model = "hest"'):
        Tissue(path=hest[1])
