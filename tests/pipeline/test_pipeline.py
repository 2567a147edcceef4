"""Every kind of detector through every mode of running, against its arithmetic on the whole image.

A new kind joins by a line in `pipeline_cases.CASES`, and a new mode as one test that takes `subject`.
"""

import dataclasses
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from helpers import interrupted
from pipeline_cases import CASES, CHANNELS, LARGE, LEAST_CELL, SMALL, Case, Scene, make_scene
from truth import Truth, check_cascade, check_complete_audit, check_found, enlarged

import cascade_dask as cd
from cascade_dask import detectors as D
from cascade_dask import retry
from cascade_dask.engine.reading import Reader
from cascade_dask.errors import InputError

COMPLETE = 1e9
GATE = cd.Stage(D.Intensity(), 1, LEAST_CELL / 2, channel="marker")
BLIND_GATE = dataclasses.replace(GATE, threshold=10 * LEAST_CELL)
# Both cut through cells: within blocks at the top left, and near the blocks' own edges at the bottom and the right.
REGION = {"y": (11, 64), "x": (10, 96)}
OUTLINE = np.fromfunction(lambda y, x: (y + x > 14) & (y < 31) & (x < 47), SMALL)
MASK = cd.Stage(D.Mask(OUTLINE.astype(np.uint8)), 1)
IN_MASK = enlarged(OUTLINE, (2, 2), LARGE)
IN_REGION = np.zeros(LARGE, bool)
IN_REGION[slice(*REGION["y"]), slice(*REGION["x"])] = True


class Sample(NamedTuple):
    """An image on disk, with its true objects."""

    path: Path
    scene: Scene
    truth: Truth


class Subject(NamedTuple):
    """A case and its images. `reordered` is the small one with its channels in another order."""

    case: Case
    small: Sample
    large: Sample
    reordered: Sample

    def cascade(self, *gates, audit=0):
        stages = [*gates, self.case.last_stage(self.large.scene)]
        return cd.Cascade(stages, per_plane=self.case.per_plane, audit=audit)

    def touching(self, plane):
        """The large image's objects that touch an area, which holds for all of its planes."""
        where = np.broadcast_to(plane, self.large.scene.cells.shape)
        part = self.large.truth.touching(where)
        assert 0 < len(part) < len(self.large.truth) and len(part.touching(~where)), "no object crosses the edge"
        return part


def divided(components, case, path, scene, client):
    """The true components as `split` divides them in a single block, once that is seen to give the planted cells.

    Which side of a neck a voxel falls on is the method's own choice, so no other reference can be exact.
    """
    cascade = cd.Cascade([dataclasses.replace(case.last_stage(scene), block=LARGE)])
    labels = np.asarray(cd.run(cascade, path, path.with_suffix(".whole"), client=client, progress=False).labels)
    np.testing.assert_array_equal(labels > 0, components.labels() > 0)
    assert labels.max() == scene.cells.max() > len(components)
    shared = np.unique(np.c_[labels[labels > 0], scene.cells[labels > 0]], axis=0, return_counts=True)[1]
    assert np.sort(shared)[-scene.cells.max() :].sum() > 0.95 * shared.sum()
    return Truth.of_labels(scene.voxels, labels, scene.channel("GFP"))


@pytest.fixture(scope="module", params=CASES)
def subject(request, tmp_path_factory, client):
    make, axes = CASES[request.param]
    folder = tmp_path_factory.mktemp("subject")
    scenes = {
        "small": make_scene(axes, SMALL, CHANNELS, 0),
        "reordered": make_scene(axes, SMALL, ("GFP", "marker", "DAPI"), 0),
        "large": make_scene(axes, LARGE, CHANNELS, 1),
    }
    case = make([scenes[name].channel("GFP") for name in ("small", "large")], folder)
    assert request.param not in D.KINDS or case.detector.kind == request.param
    samples = {}
    for name, scene in scenes.items():
        path, truth = scene.write(folder / f"{name}.zarr"), case.truth(scene)
        if "split" in case.stage:
            truth = divided(truth, case, path, scene, client)
        samples[name] = Sample(path, scene, truth)
    assert len(samples["small"].truth) >= 2 and len(samples["large"].truth) >= 8
    return Subject(case, **samples)


def test_every_kind_of_detector_has_a_case():
    assert set(D.KINDS) <= set(CASES)


def test_dense(subject, run):
    check_found(run(subject.cascade(), subject.large.path), subject.large.truth)


def test_gated_with_a_complete_audit(subject, run):
    result = run(subject.cascade(GATE, audit=COMPLETE), subject.large.path)
    missed = check_complete_audit(result, subject.large.truth)
    assert 0 < len(missed) < len(subject.large.truth)
    assert not missed.touching(subject.large.scene.channel("marker") >= LEAST_CELL)


def test_gated_in_this_process(subject, run):
    result = run(subject.cascade(GATE, audit=COMPLETE), subject.large.path, workers=0)
    assert 0 < len(check_complete_audit(result, subject.large.truth)) < len(subject.large.truth)


def test_gated_with_no_block_stated(subject, run):
    """Models then get small blocks that share calls."""
    cascade = subject.cascade(GATE, audit=COMPLETE)
    last = dataclasses.replace(cascade.stages[-1], block=None)
    result = run(dataclasses.replace(cascade, stages=[GATE, last]), subject.large.path, workers=0)
    check_complete_audit(result, subject.large.truth)
    if last.detector.kind in ("torch", "unet", "forest", "ilastik", "distilled"):
        assert result.summary["stages"][-1]["largest_call"] == list(LARGE)
        assert result.summary["stages"][-1]["block"] == [32, 32]


def test_region(subject, run):
    check_found(run(subject.cascade(), subject.large.path, region=REGION), subject.touching(IN_REGION))


def test_masked(subject, run):
    """The dense run of a cascade drops its gate, and keeps its mask."""
    check_found(run(subject.cascade(MASK, GATE).dense(), subject.large.path), subject.touching(IN_MASK))


def test_gated_cohort(subject, client, tmp_path):
    """The small image is first, so that nothing made for it may serve the large one."""
    samples = {"small": subject.small, "large": subject.large, "reordered": subject.reordered}
    images = {name: sample.path for name, sample in samples.items()}
    cohort = cd.run_cohort(subject.cascade(GATE), images, tmp_path, client=client, progress=False)
    assert not cohort.failed
    for name, sample in samples.items():
        missed = check_cascade(cohort[name], sample.truth)
        assert not missed.touching(sample.scene.channel("marker") >= LEAST_CELL)
    assert cohort.count == len(cohort.objects) == sum(cohort[name].count for name in samples)


def test_resumed(subject, run, tmp_path):
    assert interrupted(lambda: run(subject.cascade(), subject.large.path, tmp_path / "out"), records=3)
    assert any(tmp_path.glob("out/journal/*/last/scan/*.npz"))
    check_found(run(subject.cascade(), subject.large.path, tmp_path / "out"), subject.large.truth)


def test_a_damaged_chunk_fails_the_run(subject, run, tmp_path, monkeypatch):
    """The damaged chunk lies under an object, and behind a mask, which reads no voxel."""
    monkeypatch.setattr(retry, "_PAUSES_S", (0,))
    path = shutil.copytree(subject.large.path, tmp_path / "damaged.zarr")
    *planes, y, x = np.transpose(subject.touching(IN_MASK).objects[-1].voxels)[0]
    index = [subject.large.scene.names.index("GFP"), *(0 for _ in planes), y // 32, x // 32]
    chunk = path.joinpath("0/c", *map(str, index))
    chunk.write_bytes(chunk.read_bytes()[:-20])
    with pytest.raises(cd.CascadeError, match="reading failed"):
        run(subject.cascade(MASK), path, tmp_path / "out")
    with pytest.raises(cd.CascadeError):
        cd.open_result(tmp_path / "out")


def test_a_read_that_fails_within_a_batch_fails_the_run(subject, run, tmp_path, monkeypatch):
    """The reader refuses while a detector still holds earlier blocks, and must not be taken for the detector."""
    slabs = Reader.slabs

    def first_slab_only(reader, groups):
        for slab in slabs(reader, groups):
            yield slab
            if (tmp_path / "out/run.json").exists():  # The probe is over.
                raise InputError("a plane has another shape")

    monkeypatch.setattr(Reader, "slabs", first_slab_only)
    with pytest.raises(cd.CascadeError, match="a plane has another shape"):
        run(subject.cascade(), subject.large.path, tmp_path / "out")
    assert not cd.open_result(tmp_path / "out", unfinished=True).finished


def test_complete_audit_under_a_region_and_a_mask(subject, run):
    """The gate flags nothing, so the audit must find every object, and follow it out of both."""
    result = run(subject.cascade(MASK, BLIND_GATE, audit=COMPLETE), subject.large.path, region=REGION)
    truth = subject.touching(IN_REGION & IN_MASK)
    assert len(check_complete_audit(result, truth)) == len(truth)
