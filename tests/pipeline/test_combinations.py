"""Features in seeded combinations: under a complete audit, found plus missed is the reference, object for object.

COMBINATIONS sets how many are tried.
"""

import dataclasses
import itertools
import os
from collections import namedtuple

import numpy as np
import pytest
from helpers import blobs, box_mean, interrupted, pyramid
from scipy import ndimage
from truth import Truth, check_complete_audit, check_found, enlarged, label_apart

import cascade_dask as cd
from cascade_dask import detectors as D

SEEDS = range(int(os.environ.get("COMBINATIONS", 36)))
CHOICES = {
    "ndim": [1, 2, 3],
    "time": [False, True],
    "channels": [1, 3],
    "stored_levels": [False, True],
    "filtered": [False, True],
    "faces_only": [False, True],
    "min_size": [0, 5],
    "gates": [0, 1, 2],
    "margin": [0, 2],
    "region": [False, True],
    "mask": [False, True],
    "split": [False, True],
    "resume": [False, True],
    "calibrate": [False, True],
    "deep_tree": [False, True],
}
Features = namedtuple("Features", CHOICES)
LONGEST_SIDE = {1: 300, 2: 56, 3: 20}
THRESHOLD = 1000


def features_of(seed):
    """Each twelve seeds deal out every feature's values evenly, so that few seeds cover all pairs."""
    deal, place = divmod(seed, 12)
    random = np.random.default_rng([deal, 0])
    return Features(*(random.permutation(np.resize(values, 12))[place].item() for values in CHOICES.values()))


def test_every_pair_of_features_meets():
    drawn = [features_of(seed)._asdict() for seed in SEEDS]
    for first, second in itertools.combinations(CHOICES, 2):
        met = {(features[first], features[second]) for features in drawn}
        assert met == set(itertools.product(CHOICES[first], CHOICES[second])), (first, second)


class Setting:
    """A random image, cascade and region with the given features."""

    def __init__(self, features, seed):
        self.features = features
        self.random = np.random.default_rng([seed, 1])
        longest = LONGEST_SIDE[features.ndim]
        sides = self.random.integers(longest // 2, longest, features.ndim)
        if features.ndim > 1 and self.random.random() < 0.2:
            sides[0] = self.random.choice([2, 5])
        self.space = tuple(sides.tolist())
        self.frames = (2,) if features.time else ()
        self.shape = self.frames + self.space
        self.axes = ("t" if features.time else "") + "zyx"[-features.ndim :]
        self.connectivity = 1 if features.faces_only else features.ndim
        self.voxels = np.stack([self._channel() for _ in range(features.channels)])
        self.channel = int(self.random.integers(features.channels))
        self.asked = np.ones(self.shape, bool)
        self.region = self._region() if features.region else None
        self.image = self._image()
        masks = [self._mask()] if features.mask else []
        gates = [self._gate(level) for level in range(features.gates, 0, -1)]
        self.cascade = cd.Cascade([*masks, *gates, self._last_stage()], self.connectivity, audit=1e9, seed=seed)

    def _channel(self):
        sigma = (0,) * len(self.frames) + (self.random.choice([0.7, 1.5]),) * len(self.space)
        return blobs(self.shape, self.random.integers(1000), sigma, self.random.choice([0.02, 0.1, 0.25]))

    def _image(self):
        if not self.features.stored_levels:
            return cd.open_image(self.voxels, axes=f"c{self.axes}")
        steps = self.random.integers(1, 4, len(self.space))
        steps[-1] += 1
        factors = [steps, np.where(steps > 1, 2 * steps, 1)]
        unreduced = (1,) * (1 + len(self.frames))
        levels = pyramid(self.voxels, [(*unreduced, *factor) for factor in factors])
        # The shapes of levels so small would fit several factors.
        sizes = [[1] * len(steps), *(factor.tolist() for factor in factors)]
        return cd.open_image(levels, axes=f"c{self.axes}", voxel_size=sizes)

    def _region(self):
        starts = [int(self.random.integers(n // 2 + 1)) for n in self.shape]
        stops = [int(self.random.integers(start + 1, n + 1)) for start, n in zip(starts, self.shape, strict=True)]
        inside = np.zeros(self.shape, bool)
        inside[*map(slice, starts, stops)] = True
        self.asked &= inside
        return dict(zip(self.axes, zip(starts, stops, strict=True), strict=True))

    def _mask(self):
        """It has no time axis, and is half the size of an image whose sides are all even."""
        factors = [1 if any(n % 2 for n in self.space) else 2] * len(self.space)
        marked = blobs(tuple(np.floor_divide(self.space, factors)), self.random.integers(1000), 3, 0.4) > 1000
        self.asked &= enlarged(marked, factors, self.space)
        return cd.Stage(D.Mask(marked.astype(np.uint8)), 2)

    def _gate(self, level):
        """Its threshold may be so high that it misses most objects, or all."""
        threshold = np.quantile(self.voxels[self.channel], self.random.choice([0.9, 0.99, 0.998, 1]))
        options = {"channel": self.channel, "block": 5, "margin": self.features.margin, "downsample": "max"}
        return cd.Stage(D.Intensity(), level, float(threshold), **options)

    def _last_stage(self):
        features = self.features
        block = tuple(int(self.random.integers(n // 8 + 1, n // 2 + 1)) for n in self.space)
        options = {"channel": self.channel, "block": block, "min_size": features.min_size}
        detector = D.Function(box_mean) if features.filtered else D.Intensity()
        return cd.Stage(detector, 0, THRESHOLD, halo=1, split=4 if features.split else None, **options)

    def truth(self, run):
        """The objects that touch the region and the mask."""
        scores = self.voxels[self.channel].copy()
        if self.features.filtered:
            for frame in np.ndindex(self.frames):
                scores[frame] = box_mean(scores[frame])
        labels = label_apart(scores > THRESHOLD, len(self.frames), self.features.min_size, self.connectivity)
        if self.features.split:
            labels = self._divided(labels, run)
        return Truth.of_labels(self.voxels, labels, scores).touching(self.asked)

    def _divided(self, components, run):
        """Where `split` cuts is its own choice, so that is taken from a single block, and held to the components."""
        stage = dataclasses.replace(self.cascade.stages[-1], block=self.space)
        labels = np.asarray(run(cd.Cascade([stage], self.connectivity), self.image).labels)
        for voxels in ndimage.value_indices(labels, ignore_value=0).values():
            assert components[voxels].min() == components[voxels].max() > 0
        assert self.features.min_size or np.array_equal(labels > 0, components > 0)
        return labels


@pytest.mark.filterwarnings("ignore::cascade_dask.CascadeWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_found_plus_missed_is_the_reference(seed, run, request, tmp_path):
    features = features_of(seed)
    print(features)
    if features.deep_tree:
        request.getfixturevalue("deep_tree")
    setting = Setting(features, seed)
    truth = setting.truth(run)

    def attempt():
        recall = 0.8 if features.calibrate else None
        return run(setting.cascade, setting.image, tmp_path / "out", region=setting.region, recall=recall)

    if features.resume:
        interrupted(attempt, records=int(setting.random.integers(1, 12)))
    result = attempt()
    if result.summary["audit"] is None:
        check_found(result, truth)
    else:
        check_complete_audit(result, truth)
