"""A detector of each kind, with its arithmetic on a whole image, and the images that they are tried on."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import h5py
import numpy as np
import torch
import torchvision
from cells import value_boxes
from helpers import box_mean, pyramid, write_ome
from networks import UNet, seeded, whole
from scipy import ndimage
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge
from truth import Truth, enlarged, label_apart

import cascade_dask as cd
from cascade_dask import detectors as D
from cascade_dask.detectors import architectures
from cascade_dask.detectors.distilled.network import GateNetwork, weights_as_text
from cascade_dask.detectors.model_file import Card, write_model
from cascade_dask.detectors.pixels.features import Features
from cascade_dask.detectors.pixels.trees import Trees
from cascade_dask.detectors.ssd.network import Decoded, SsdNetwork

CHANNELS = ("DAPI", "GFP", "marker")
SMALL, LARGE = (48, 64), (96, 128)
PLANES = 3
DIAMETER = 9
STEP = 100
"""Each cell's brightness in GFP is its own multiple of this, plus noise that stays below the next."""
LEAST_CELL = 1000
MIN_SIZE = 4
MEAN, STD = 800, 300


class Scene(NamedTuple):
    """`voxels` has a channel for each of `names`. `cells` is the label image of the cells in GFP."""

    axes: str
    names: tuple
    voxels: np.ndarray
    cells: np.ndarray

    def channel(self, name):
        return self.voxels[self.names.index(name)]

    def write(self, path):
        """As OME-Zarr, with a second level that has half the height and width."""
        lead = (1,) * (self.voxels.ndim - 2)
        levels = pyramid(self.voxels, [(*lead, 2, 2)])
        return write_ome(path, levels, (1, *self.cells.shape[:-2], 32, 32), axes=f"c{self.axes}", names=self.names)


def scattered_cells(shape, random):
    """A label image of discs, some in touching pairs, each through a random range of the planes if there are any."""
    cells = np.zeros(shape, int)
    y, x = np.indices(shape[-2:])
    for centre in np.argwhere((y % 19 == 9) & (x % 21 == 7)):
        centre = centre + random.integers([-2, -1], [3, 1])
        planes = [slice(random.integers(2), random.integers(2, n + 1)) for n in shape[:-2]]
        for shift in [0, DIAMETER - 1][: random.integers(1, 3)]:
            cells[*planes, np.hypot(y - centre[0], x - centre[1] - shift) < DIAMETER / 2] = cells.max() + 1
    return cells


def make_scene(axes, plane, names, seed):
    """GFP shows the cells, and DAPI other ones. The marker shows only those on the left, so a gate on it misses."""
    random = np.random.default_rng(seed)
    shape = (PLANES,) * (len(axes) - 2) + plane
    cells = scattered_cells(shape, random)
    signals = {
        "GFP": np.where(cells > 0, LEAST_CELL + STEP * (cells % 11), 0),
        "DAPI": np.where(np.roll(cells, 9, axis=-2) > 0, LEAST_CELL, 0),
        "marker": np.where((cells > 0) & (np.arange(plane[1]) < 24), LEAST_CELL, 0),
    }
    noise = {name: random.integers(0, STEP // 2, shape) for name in CHANNELS}
    return Scene(axes, names, np.stack([signals[name] + noise[name] for name in names]).astype(np.uint16), cells)


@dataclass(frozen=True)
class Case:
    """A last stage. `score` is its detector's arithmetic on the whole of the stage's channels.

    It gives a score for each voxel, or for a detector of boxes their rows.
    """

    detector: D.Detector
    score: Callable
    threshold: float
    stage: dict = field(default_factory=dict)
    per_plane: bool = False

    def last_stage(self, scene):
        block = (2, 16, 16)[-len(scene.axes) :] if scene.axes[0] == "z" else 16
        options = {"channel": "GFP", "block": block, "min_size": MIN_SIZE} | self.stage
        return cd.Stage(self.detector, 0, self.threshold, **options)

    def truth(self, scene):
        channel = self.last_stage(scene).channel
        shown = scene.channel(channel) if isinstance(channel, str) else np.stack(list(map(scene.channel, channel)))
        scores = self.score(shown)
        if self.detector.finds_boxes:
            return Truth.of_boxes(scene.voxels, scores[scores[:, -1] > self.threshold], MIN_SIZE)
        apart = int(self.per_plane or scene.axes[0] == "t")
        return Truth.of_labels(scene.voxels, label_apart(scores > self.threshold, apart, MIN_SIZE), scores)


def cut(score, images, share=0.2):
    """A threshold with about `share` of the scores above it and none near it, so that rounding flips nothing."""
    ranked = np.sort(np.concatenate([np.ravel(score(image)) for image in images]))
    above = int(share * len(ranked))
    near = ranked[-above - above // 4 : -above + above // 4]
    widest = np.argmax(np.diff(near))
    return float(near[widest : widest + 2].mean())


def gaussian(image, sigma, truncate, ndim=2):
    return ndimage.gaussian_filter(image.astype(float), sigma, mode="mirror", truncate=truncate, axes=range(-ndim, 0))


def ilastik_smoothing(image):
    """ilastik's Gaussian feature at a scale of 0.7: it smooths once to prepare, and once as the feature."""
    return gaussian(gaussian(image, 0.7, 3.5), 0.7, 2)


def cell_numbers(block):
    return np.where(block >= LEAST_CELL, block // STEP, 0)


def cell_boxes(block):
    """A box for each bright component, scored by its brightest voxel."""
    labels, count = ndimage.label(block >= LEAST_CELL)
    return np.c_[value_boxes(labels)[:, :-1], ndimage.maximum(block, labels, range(1, count + 1))]


# Each function below makes a case, given the GFP channels of the scenes and a folder for its model.


def intensity(images, folder):
    return Case(D.Intensity(), lambda image: image, LEAST_CELL / 2)


def blob(images, folder, ndim=2):
    def score(image):
        sigma = 6 / (2 * np.sqrt(ndim))
        return gaussian(image, sigma, 3, ndim) - gaussian(image, 1.6 * sigma, 3, ndim)

    return Case(D.Blob(6, ndim=ndim), score, cut(score, images))


def blob_in_3d(images, folder):
    return blob(images, folder, ndim=3)


def mask(images, folder):
    marked = images[0] >= LEAST_CELL

    def score(image):
        return enlarged(marked, np.floor_divide(image.shape, marked.shape), image.shape)

    return Case(D.Mask(marked.astype(np.uint8)), score, 0.5)


def function(images, folder):
    return Case(D.Function(box_mean), box_mean, LEAST_CELL / 2)


def function_per_plane(images, folder):
    def score(image):
        return np.stack([box_mean(plane) for plane in image])

    return Case(D.Function(box_mean, ndim=2), score, LEAST_CELL / 2, per_plane=True)


def instances(images, folder):
    def score(image):
        """Of two voxels of different cells that touch, the later in raster order is left out."""
        numbers = cell_numbers(image)
        earlier = np.arange(9).reshape(3, 3) <= 4
        highest = ndimage.maximum_filter(numbers, footprint=earlier, mode="constant")
        lowest = ndimage.minimum_filter(np.where(numbers, numbers, 99), footprint=earlier, mode="constant", cval=99)
        return (numbers > 0) & (highest == lowest)

    return Case(D.Function(cell_numbers, instances=True), score, 0.5)


def split(images, folder):
    """Its truth is the components, which `test_pipeline` then divides."""
    return Case(D.Intensity(), lambda image: image, LEAST_CELL / 2, {"split": DIAMETER})


def network(images, folder):
    module = seeded(UNet, depth=1)

    def score(image):
        return torch.tensor(whole(module, image[None], MEAN, STD)[0]).sigmoid().numpy()

    detector = D.Torch(module, normalize={"mean": MEAN, "std": STD}, activation="sigmoid")
    return Case(detector, score, cut(score, images, 0.1))


def forest(images, folder):
    values = np.concatenate([ilastik_smoothing(image).reshape(-1, 1) for image in images])
    trees = RandomForestClassifier(2, bootstrap=False, random_state=0)
    trees.fit(values, values.ravel() > cut(ilastik_smoothing, images))
    selection = [("GaussianSmoothing", 0.7, False)]
    card = Card("forest", 1, "uint16", (1.0, 1.0), None, Features.of(selection, 1).halo[-2:], {"features": selection})
    write_model(folder / "forest.safetensors", card, vars(Trees.from_sklearn(trees)))

    def score(image):
        return trees.predict_proba(ilastik_smoothing(image).reshape(-1, 1))[:, 1].reshape(image.shape)

    return Case(D.Forest(folder / "forest.safetensors"), score, 0.5)


def ilastik(images, folder):
    """A project with one tree of one split, in vigra's layout."""
    limit, leaf, forests = cut(ilastik_smoothing, images), 0x40000000, "PixelClassification/ClassifierForests"
    content = {
        "workflowName": "Pixel Classification",
        "Input Data/infos/lane0000/Raw Data/axistags": json.dumps({"axes": [{"key": key} for key in "yx"]}),
        "Input Data/infos/lane0000/Raw Data/shape": SMALL,
        "FeatureSelections/FeatureIds": [b"GaussianSmoothing"],
        "FeatureSelections/Scales": [0.7],
        "FeatureSelections/SelectionMatrix": [[True]],
        "PixelClassification/LabelNames": [b"background", b"cell"],
        f"{forests}/known_labels": [1, 2],
        f"{forests}/Forest0000/_ext_param/column_count_": [1.0],
        f"{forests}/Forest0000/_options/predict_weighted_": [0.0],
        f"{forests}/Forest0000/Tree_0/topology": [1, 2, 0, 0, 7, 9, 0, leaf, 2, leaf, 5],
        f"{forests}/Forest0000/Tree_0/parameters": [1, limit, 1, 1, 0, 1, 0, 1],
    }
    with h5py.File(folder / "project.ilp", "w") as file:
        file.update(content)
    return Case(D.Ilastik(folder / "project.ilp", "cell"), lambda image: ilastik_smoothing(image) >= limit, 0.5)


def write_network(path, kind, module, halo, design):
    design = {"normalize": {"mean": [MEAN], "std": [STD]}, **design}
    tensors = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    write_model(path, Card(kind, 1, "uint16", (1.0, 1.0), None, (halo, halo), design), tensors)
    return path


@torch.no_grad()
def fit_head(module, image):
    """Fit a U-Net's last convolution to the cells by least squares. A random one marks only the edges."""
    head = module.segmentation_head[0]
    features = module.decoder(module.encoder((torch.tensor(image / 1).float()[None, None] - MEAN) / STD))
    inputs = torch.nn.functional.unfold(features, 3, padding=1)[0].T.numpy()
    fitted = Ridge(1e-2).fit(inputs.astype(float), np.where(image.ravel() >= LEAST_CELL, 2, -2))
    head.weight[:] = torch.tensor(fitted.coef_).reshape(head.weight.shape)
    head.bias[:] = fitted.intercept_


def unet(images, folder):
    module = seeded(architectures.unet, "resnet18", 2, 1, False).eval()
    fit_head(module, images[-1])
    halo = 28  # The reach of this encoder at this depth.
    path = write_network(folder / "unet.safetensors", "unet", module, halo, {"encoder": "resnet18", "depth": 2})

    def score(image):
        return torch.tensor(whole(module, image[None], MEAN, STD)[0]).sigmoid().numpy()

    return Case(D.UNet(path), score, cut(score, images, 0.15), {"block": 32})


def tissue(images, folder):
    def score(image):
        chroma = ndimage.uniform_filter(np.ptp(image, axis=0).astype(float), 3, mode="nearest")
        return chroma / (chroma + 0.0185 * 65535)

    # Means of nine whole numbers are never within rounding of this chroma.
    return Case(D.Tissue(chroma=0.0185, smooth=1), score, 0.5, {"channel": ["GFP", "marker", "DAPI"]})


def screen(images, folder):
    def score(image):
        return (ndimage.uniform_filter(image.astype(float), 3, mode="nearest") - 50) / 200

    return Case(D.Screen([{"filter": "value1", "channel": 0, "base": 50, "spread": 200}]), score, cut(score, images))


def distilled(images, folder):
    module = seeded(GateNetwork, 1, (2, 2)).half().float()

    def score(image):
        return whole(module, image[None], MEAN, STD)[0]

    detector = D.Distilled((2, 2), {"mean": [MEAN], "std": [STD]}, weights_as_text(module))
    return Case(detector, score, cut(score, images))


def boxes(images, folder):
    return Case(D.Boxes(cell_boxes), cell_boxes, LEAST_CELL + 1.9 * STEP, {"halo": 2 * DIAMETER + 2})


def ssd(images, folder):
    """Its random weights see far, so its halo is the whole image. Frames are shrunk, to keep that cheap."""
    module = seeded(SsdNetwork, "resnet18", 1).eval()
    for head in module.heads:
        head.bias.data.zero_()
        head.weight.data[4::5] *= 10  # Spreads the scores, and leaves the boxes near their default sizes.
    design = {"backbone": "resnet18", "shrink": 2, "scales": [0.015, 0.02, 0.03]}
    stride = 16 * design["shrink"]
    path = write_network(folder / "ssd.safetensors", "ssd", module, max(LARGE), design)

    def score(image):
        image = np.pad(image, [(0, -n % stride) for n in image.shape], "edge")
        rows = torch.tensor(whole(Decoded(module, design["scales"], design["shrink"]), image[None], MEAN, STD)[0])
        return rows[torchvision.ops.nms(rows[:, :4], rows[:, 4], 0.5)].numpy()

    return Case(D.SSD(path), score, cut(lambda image: score(image)[:, -1], images, 0.15), {"block": 32})


CASES = {
    "intensity": (intensity, "yx"),
    "blob": (blob, "yx"),
    "mask": (mask, "yx"),
    "function": (function, "yx"),
    "torch": (network, "yx"),
    "forest": (forest, "yx"),
    "ilastik": (ilastik, "yx"),
    "unet": (unet, "yx"),
    "tissue": (tissue, "yx"),
    "screen": (screen, "yx"),
    "distilled": (distilled, "yx"),
    "boxes": (boxes, "yx"),
    "ssd": (ssd, "yx"),
    "split": (split, "yx"),
    "instances": (instances, "yx"),
    "blob in 3D": (blob_in_3d, "zyx"),
    "function per plane": (function_per_plane, "zyx"),
}
"""For each kind of detector, under its own name, and for each variant: what makes the case, and its images' axes."""
