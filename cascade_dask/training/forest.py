"""Fits a random forest to examples, with scikit-learn, on the features that the detector computes."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage
from sklearn.ensemble import RandomForestClassifier

from cascade_dask.detectors.base import View
from cascade_dask.detectors.model_file import Card, write_model
from cascade_dask.detectors.pixels.features import FAMILIES, Features
from cascade_dask.detectors.pixels.trees import Classifier, Trees
from cascade_dask.geometry import Box
from cascade_dask.image import Array
from cascade_dask.training.examples import Example
from cascade_dask.training.marks import BACKGROUND, OBJECT, UNLABELLED, bounds

SCALES = {1: (0.7, 1.6, 4.0, 10.0), 2: (0.7, 1.6, 4.0, 10.0), 3: (0.7, 1.6, 3.5)}
"""The default sigmas, by the number of axes that are filtered."""

_SAMPLES = 8000
"""The voxels of each class that are drawn at first."""
_ROUNDS = 3
"""How often voxels that a draft gets wrong are added."""
_DRAFT_TREES = 24
_LEAF = 3
"""The fewest voxels in a leaf, where each class has at least 20 times as many."""


class ForestTrainer:
    """The trainer of one level's forest. `assumed` says that the background may hide objects."""

    def __init__(
        self, view: View, ndim: int, scales: Sequence[float] | None, trees: int, assumed: bool, seed: int
    ) -> None:
        self.view = view
        self.trees = trees
        self.assumed = assumed
        self.seed = seed
        self.selection = [(family, scale, ndim == 3) for family in FAMILIES for scale in scales or SCALES[ndim]]
        self.features = Features.of(self.selection, view.channels)
        self.halo = self.features.halo[-ndim:]
        self.steps = 2 if assumed else 1 + _ROUNDS

    def wants_all(self, examples: list[Example]) -> bool:
        return any(sum(np.count_nonzero(e.train == mark) for e in examples) < _SAMPLES for mark in (BACKGROUND, OBJECT))

    def fit(self, examples: list[Example], path: Path, advance: Callable[[], None]) -> None:
        """Fit the forest to a sample of each class and to hard voxels, and write it.

        Hard voxels are those that a draft gets wrong. Where the background is only assumed, a draft may know
        better than the marks, and they are the voxels that ring the objects.
        """
        examples = [example for example in examples if example.train.any()]
        rng = np.random.default_rng(self.seed)
        unused = [example.train.copy() for example in examples]
        drawn = [_draw([marks == mark for marks in unused], _SAMPLES, rng) for mark in (BACKGROUND, OBJECT)]
        values, wanted = self._sample(examples, [np.r_[a, b] for a, b in zip(*drawn, strict=True)], unused)
        if self.assumed:
            values, wanted = self._without_unmarked_objects(values, wanted)
        for _ in range(self.steps - 1):
            if self.assumed:
                hard = [(marks == BACKGROUND) & _rim(e.marks) for e, marks in zip(examples, unused, strict=True)]
            else:
                hard = self._wrong(examples, unused, values, wanted)
            more_values, more_wanted = self._sample(examples, _draw(hard, _SAMPLES // 2, rng), unused)
            values = np.r_[values, more_values]
            wanted = np.r_[wanted, more_wanted]
            advance()
        trees = self._use(self._grow(values, wanted, self.trees))
        write_model(path, Card.of("forest", self.view, self.halo, {"features": self.selection}), vars(trees))
        advance()

    def scores(self, voxels: Array, keep: Box) -> Array:
        return self.classifier.scores(voxels, keep, None)

    def _without_unmarked_objects(self, values: Array, wanted: Array) -> tuple[Array, Array]:
        """Drop the background that a draft which never saw it takes for an object."""
        background = ~wanted
        if background.sum() < 2:
            return values, wanted
        kept = np.ones(len(wanted), bool)
        odd = np.cumsum(background) % 2 == 1
        for half in (background & odd, background & ~odd):
            kept[half] = ~self._grow(values[~half], wanted[~half], _DRAFT_TREES).predict(values[half])
        return (values, wanted) if wanted[kept].all() else (values[kept], wanted[kept])

    def _grow(self, values: Array, wanted: Array, trees: int) -> RandomForestClassifier:
        leaf = _LEAF if min(wanted.sum(), (~wanted).sum()) >= 20 * _LEAF else 1
        forest = RandomForestClassifier(trees, min_samples_leaf=leaf, n_jobs=-1, random_state=self.seed)
        return forest.fit(values, wanted)

    def _use(self, forest: RandomForestClassifier) -> Trees:
        """Score with `forest` from now on, and return its trees."""
        trees = Trees.from_sklearn(forest)
        self.classifier = Classifier(self.features, trees)
        return trees

    def _wrong(self, examples: list[Example], unused: list[Array], values: Array, wanted: Array) -> list[Array]:
        """The unused marks that a draft on `values` contradicts."""
        if any(marks.any() for marks in unused):
            self._use(self._grow(values, wanted, _DRAFT_TREES))
        masks = [np.zeros(marks.shape, bool) for marks in unused]
        for example, marks, wrong in zip(examples, unused, masks, strict=True):
            if marks.any():
                box = bounds(marks)
                found = self.classifier.scores(example.voxels, box, 0.5) > 0.5
                wrong[box.slices] = marks[box.slices] == np.where(found, np.uint8(BACKGROUND), np.uint8(OBJECT))
        return masks

    def _sample(self, examples: list[Example], places: list[Array], unused: list[Array]) -> tuple[Array, Array]:
        """The features and classes at flat `places` of each example, which are struck from `unused`."""
        values = [np.empty((0, self.features.columns), np.float32)]
        wanted = [np.empty(0, bool)]
        for example, flat, marks in zip(examples, places, unused, strict=True):
            if len(flat):
                points = np.stack(np.unravel_index(flat, marks.shape), 1)
                values.append(self.features.at(example.voxels, points))
                wanted.append(marks[*points.T] == OBJECT)
                marks[*points.T] = UNLABELLED
        return np.concatenate(values), np.concatenate(wanted)


def _draw(masks: list[Array], count: int, rng: np.random.Generator) -> list[Array]:
    """Flat places in each mask: `count` in all, or every one if there are fewer."""
    sizes = np.array([np.count_nonzero(mask) for mask in masks])
    shares = rng.multivariate_hypergeometric(sizes, min(count, sizes.sum()))
    return [rng.choice(np.flatnonzero(mask), share, replace=False) for mask, share in zip(masks, shares, strict=True)]


def _rim(marks: Array) -> Array:
    """The objects, the unlabelled shells around them, and one voxel more."""
    pieces, count = ndimage.label(marks != BACKGROUND)
    holds_object = np.bincount(pieces[marks == OBJECT], minlength=count + 1) > 0
    return np.asarray(ndimage.binary_dilation(holds_object[pieces]))
