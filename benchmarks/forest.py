"""Features and a 100-tree forest in 3D on one core, against scikit-image and scikit-learn; and ilastik's projects."""

import os
import subprocess
import sys

import imagecodecs
import numpy as np
import tifffile
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

from benchmarks.common import median_time, real_data, report, scratch, share_allocator, speed_up, timed
from cascade_dask.analysis.evaluation.points import read_points
from cascade_dask.detectors.pixels.features import FAMILIES, Features
from cascade_dask.detectors.pixels.project import read_project
from cascade_dask.detectors.pixels.trees import Classifier, Trees
from cascade_dask.geometry import Box
from cascade_dask.image.opening import open_image
from cascade_dask.training.marks import BACKGROUND, OBJECT
from cascade_dask.training.spots import Spots

# What multiscale_basic_features gives: a Gaussian, its gradient's size and three Hessian eigenvalues at each scale.
LIKE = Features.of([(FAMILIES[family], scale, True) for family in (0, 2, 5) for scale in (1, 2, 4)], 1)
ALL = Features.of([(family, scale, True) for family in FAMILIES for scale in (0.7, 1.6, 3.5)], 1)
ILASTIK = {
    "PixelClass": ("1channel.png", "1channel_pc1xyc"),
    "2464_PixelClassification_xy_input": ("1channel.png", "1channel_pc1xy"),
    "PixelClass3Channel": ("3channel.png", "3channel_pc3c"),
    "PixelClass3D": ("3D.npy", "3D_pc3d"),
    "PixelClass3D_2D_3D_feature_mix": ("3D.npy", "3D_pc3d2dfm"),
}
FIRST_SCORE = """
import sys, numpy as np
from cascade_dask.detectors.pixels.project import read_project
from cascade_dask.detectors.pixels.trees import Classifier
from cascade_dask.geometry import Box
Classifier(*read_project(sys.argv[1], 1)[:2]).scores(np.load(sys.argv[2])[None, ..., 0], Box.of((64,) * 3), 0.5)
"""


def main():
    share_allocator()
    if data := real_data():
        against_scikit(data / "somas")
        ilastik(data / "ilastik")


def peer_features(volume):
    values = multiscale_basic_features(volume.astype(np.float32), sigma_min=1, sigma_max=4, workers=1)
    return values.reshape(volume.size, -1)


def samples(folder, volume):
    """Voxels at the listed somas, and 8,000 from around them."""
    image = open_image(volume)
    points = read_points(folder / "cell_classification.xml", image.axes, volume.shape)
    spots = Spots(points, np.array([1.6, 4, 4]), image, Box.of(volume.shape), False, 0)
    marks = np.zeros(volume.shape, np.uint8)
    for cell in spots.cells:
        marks[cell.slices] = spots.read(cell)
    around = np.random.default_rng(0).choice(np.flatnonzero(marks == BACKGROUND), 8000, replace=False)
    places = np.r_[np.flatnonzero(marks == OBJECT), around]
    return places, marks.ravel()[places] == OBJECT


def against_scikit(folder):
    volume = tifffile.imread(folder / "crop_planes_ch0.tif")
    places, wanted = samples(folder, volume)
    whole, million = Box.of(volume.shape), volume.size / 1e6

    def fitted(values):
        return RandomForestClassifier(100, random_state=0).fit(values, wanted)

    values = peer_features(volume)
    filtering = median_time(lambda: peer_features(volume))
    peer = fitted(values[places])
    theirs = peer.predict_proba(values)[:, 1] > 0.5
    voting = median_time(lambda: peer.predict_proba(values))
    rate = million / (filtering + voting)
    report("scikit-image and scikit-learn", f"{rate:.2f} Mvox/s: filters {filtering:.1f} s, forest {voting:.1f} s")
    for name, features in (("15 like features", LIKE), ("all six families, 30 features", ALL)):
        forest = fitted(features.at(volume[None], np.stack(np.unravel_index(places, volume.shape), 1)))
        trees = Trees.from_sklearn(forest)

        def score(threshold=0.5, features=features, trees=trees):
            return Classifier(features, trees).scores(volume[None], whole, threshold)

        found = score() > 0.5
        seconds, filters = median_time(score), median_time(lambda f=features: list(f.stacks(volume[None], whole)))
        ratio = million / seconds / rate
        text = f"{million / seconds:.1f} Mvox/s, {ratio:.0f}× the peers; filters {filters:.2f} s of {seconds:.2f} s"
        report(name, text, *(("10×", ratio >= 10) if features is LIKE else ()))
        exact = million / median_time(lambda score=score: score(None))
        report(
            "  with every score exact, as the peers' are, not just those above 0.5",
            f"{exact:.1f} Mvox/s, {exact / rate:.0f}× the peers",
        )
        if features is LIKE:
            speed_up("Forest: scikit-image and scikit-learn", ratio, 10)
            changed = 0
            for stack in features.stacks(volume[None], whole):
                decided = forest.predict(stack.shaped().reshape(features.columns, -1).T)
                changed += np.count_nonzero(decided != found[stack.box.slices].ravel())
            report(
                "  decisions unlike scikit-learn's on these features", f"{changed} of {volume.size:,}", "0", not changed
            )
            report("  foreground", f"{found.mean():.2%} of voxels; the peers find {theirs.mean():.2%}")


def ilastik(folder):
    for name, (source, result) in ILASTIK.items():
        path = folder / f"Data_{source}"
        expected = np.load(folder / f"res-Data_{result}.npy")
        voxels = np.load(path) if path.suffix == ".npy" else imagecodecs.imread(path)
        voxels = np.moveaxis(voxels.reshape(*expected.shape[:-1], -1), -1, 0)
        classes = [Classifier(*read_project(folder / f"{name}.ilp", c)[:2]) for c in range(expected.shape[-1])]
        scores = np.stack([one.scores(voxels, Box.of(voxels.shape[1:]), None) for one in classes], -1)
        differing = np.mean(scores.argmax(-1) != expected.argmax(-1))
        report(f"{name}.ilp, pixels of another class", f"{differing:.4%}", "under 0.01%", differing < 1e-4)
    with scratch() as cache:
        command = [sys.executable, "-c", FIRST_SCORE, folder / "PixelClass3D.ilp", folder / "Data_3D.npy"]
        for name in ("first", "second"):
            seconds, _ = timed(
                lambda: subprocess.run(command, env={**os.environ, "NUMBA_CACHE_DIR": cache}, check=True)
            )
            report(f"a new process to its first scores, the {name} time", f"{seconds:.1f} s")
