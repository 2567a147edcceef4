"""A kind of object of another package, as the manual writes it."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import blobs, pyramid
from scipy import ndimage
from skimage.measure import label

import cascade_dask as cd
from cascade_dask.detectors import Intensity
from cascade_dask.errors import CascadeError, InputError
from cascade_dask.objects import MAX, MEASURES, SUM, ComponentKind, Measure

PAGE = (Path(__file__).parents[2] / "docs/extending/object-kind.md").read_text()
MODULE, SCRIPT, POINTS = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
THRESHOLD, CORE = 900, 1000


def shells(code=MODULE):
    notebook = {"__name__": "__main__"}
    exec(code, notebook)
    return notebook["Shells"](core=CORE)


def test_the_manuals_script_prints_what_it_says(tmp_path):
    (tmp_path / "lab_shells.py").write_text(MODULE)
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.strip() == SCRIPT.split("# ")[-1].strip(), done.stderr


@pytest.mark.usefixtures("deep_tree")
@pytest.mark.parametrize("shape", [(48, 56), (12, 20, 24)])
@pytest.mark.parametrize("gated", [False, True])
def test_labels_and_measures_are_those_of_the_whole_image(run, shape, gated):
    image = blobs(shape)
    truth = label((image > THRESHOLD).astype(int) + (image > CORE))
    gates = [cd.Stage(shells(), 1, THRESHOLD)] if gated else []
    result = run([*gates, cd.Stage(shells(), 0, THRESHOLD, block=8)], pyramid(image, [2]), workers=0)
    np.testing.assert_array_equal(result.labels, truth)
    peaks = ndimage.maximum(image, truth, result.objects["id"])
    np.testing.assert_array_equal(result.objects["peak"], peaks)
    np.testing.assert_array_equal(result.objects["is_core"], peaks > CORE)


def test_an_object_is_followed_whole_out_of_a_region(run):
    image = np.zeros((40, 40), np.uint16)
    image[4:7] = 950
    image[7:9, 20:] = 1500
    result = run([cd.Stage(shells(), threshold=THRESHOLD, block=8)], image, region="x=0:4", workers=0)
    assert result.objects[["voxels", "is_core"]].to_numpy().tolist() == [[120, False]]


def test_a_changed_kind_never_gets_the_old_result(run):
    image = blobs((32, 32))
    first = run([cd.Stage(shells(), threshold=THRESHOLD)], image, workers=0)
    changed = shells(MODULE.replace('Measure("peak"', 'Measure("most"'))
    with pytest.raises(InputError, match="detector content differs"):
        run([cd.Stage(changed, threshold=THRESHOLD)], image, first.path, workers=0)


def test_a_cohort_keeps_each_marker_in_one_column_of_an_added_measure(tmp_path):
    markers = {"DAPI": 2000, "CD3": 3}
    for file, order in (("a", ["DAPI", "CD3"]), ("b", ["CD3", "DAPI"])):
        voxels = np.stack([np.eye(9, dtype=np.uint16) * markers[name] for name in order])
        tifffile.imwrite(tmp_path / f"{file}.ome.tif", voxels, metadata={"axes": "CYX", "Channel": {"Name": order}})
    cascade = cd.Cascade([cd.Stage(shells(), threshold=THRESHOLD, channel="DAPI")])
    cohort = cd.run_cohort(cascade, str(tmp_path / "*.ome.tif"), tmp_path / "out", workers=0, progress=False)
    assert cohort.objects[["peak_0", "peak_1"]].to_numpy().tolist() == [[2000, 3]] * 2


def detector_of(made):
    @dataclass(frozen=True)
    class Own(Intensity):
        object_kind = made

    return Own()


def point_kind():
    notebook = {"__name__": "__main__"}
    exec(POINTS, notebook)
    return notebook["PointKind"]


@pytest.mark.usefixtures("deep_tree")
@pytest.mark.parametrize("mode", ["dense", "gated", "region", "recall"])
def test_the_manuals_points_are_the_voxels_above_the_threshold(run, mode):
    image = blobs((6, 24, 32), share=0.01)
    gates = [cd.Stage(Intensity(), 1, CORE)] if mode == "gated" else []
    options = {"region": {"region": "x=0:13"}, "recall": {"recall": 0.99}}.get(mode, {})
    stages = [*gates, cd.Stage(detector_of(point_kind()), 0, CORE, block=8)]
    result = run(stages, pyramid(image, [2]), workers=0, **options)
    wanted = np.argwhere(image[..., : 13 if mode == "region" else None] > CORE)
    np.testing.assert_array_equal(result.objects[list("zyx")], wanted)
    np.testing.assert_array_equal(result.objects["mean_intensity"], image[*wanted.T])
    np.testing.assert_array_equal(np.asarray(result.labels)[*wanted.T], result.objects["id"])


@pytest.mark.parametrize("options", [{"region": "x=0:8"}, {"recall": 0.9}])
def test_a_kind_that_a_skipped_block_could_cut_is_refused(run, options):
    class Clusters(point_kind()):
        def touching(self, fragments):
            return np.nonzero(np.subtract.outer(fragments.start, fragments.start) == 2)

    with pytest.raises(InputError, match="a skipped block could cut its objects"):
        run([cd.Stage(detector_of(Clusters), threshold=CORE)], blobs((32, 32)), workers=0, **options)


def test_a_transform_does_not_overflow_the_image_s_type(run):
    class Kind(ComponentKind):
        measures = (*MEASURES, Measure("squares", "intensity", SUM, transform=np.square))

    result = run([cd.Stage(detector_of(Kind), threshold=500)], np.full((4, 4), 1000, np.uint16), workers=0)
    assert result.objects["squares"].item() == 16 * 1000**2


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([Measure("peak", "score", MAX)], "one must be 'score'"),
        ([*MEASURES, Measure("voxels", "score", SUM)], "'voxels', but that name is taken"),
        ([*MEASURES, Measure("score", "score", MAX)], "'score', but that name is taken"),
        ([*MEASURES, Measure("ring_0", "score", SUM)], "'ring_0', but that name is taken"),
        ([*MEASURES, Measure("gap", "score", np.subtract)], "must be SUM, MIN, MAX or ANY"),
        ([*MEASURES, Measure("peak", "score", MAX, is_mean=True)], "its fold must be SUM"),
        ([*MEASURES, Measure("peak", "scores", MAX)], "the source of 'peak' is 'scores'"),
    ],
)
def test_a_measure_that_cannot_be_right_is_refused(run, listed, message):
    class Kind(ComponentKind):
        measures = listed

    with pytest.raises(CascadeError, match=message):
        run([cd.Stage(detector_of(Kind), threshold=THRESHOLD)], blobs((32, 32)), workers=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: found.mask, "must return a Foreground"),
        (lambda found: found._replace(values={}), "the source of 'score' is 'score'"),
        (lambda found: found._replace(labels=found.values["score"] / 7), "labels must be whole numbers"),
        (lambda found: found._replace(mask=ndimage.binary_dilation(found.mask)), "not above the threshold"),
        (lambda found: found._replace(mask=ndimage.binary_erosion(found.mask)), "depends on other voxels"),
        (lambda found: found._replace(labels=label(found.mask)), "depends on other voxels"),
    ],
)
def test_a_foreground_that_would_depend_on_the_blocks_is_refused(run, change, message):
    class Kind(ComponentKind):
        def foreground(self, output):
            return change(super().foreground(output))

    with pytest.raises(CascadeError, match=message):
        run([cd.Stage(detector_of(Kind), threshold=THRESHOLD)], blobs((32, 32)), workers=0)
