"""What release 0.1.0 wrote opens whole, and new runs equal it. `make_release_archive.py` wrote the archive."""

import contextlib
import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import release_cases as cases
import zarr

import cascade_dask as cd

# Networks compute in float32, whose rounding depends on the processor.
TOLERANCE = 1e-5
NOT_COMPARED = {"seconds", "worker_seconds", "speed_up", "versions"}

# What has changed on purpose since the release. None of it touches the objects.
CHANGED_KEYS = {
    # A function with whole-number scores may hide part of its reach, so it gets a spare halo.
    "function": {"halo"},
    # Where the probe can measure no seam, this is now null, and not 0.
    "boxes": {"seam_error"},
    "instances": {"seam_error"},
    # The audit now follows the objects of its sample, also out of a region, and follows no others.
    "region": {"blocks_followed"},
    "sampled-audit": {"blocks_followed", "missed_objects", "recall_high"},
}
AUDITED = 5


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """The unpacked archive, as the current folder."""
    folder = tmp_path_factory.mktemp("release").resolve()
    with tarfile.open(Path(__file__).with_name("release-0.1.0.tar.xz")) as packed:
        for entry in packed:
            path = folder / entry.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(packed.extractfile(entry).read().replace(cases.PLACEHOLDER, bytes(folder)))
    with contextlib.chdir(folder):
        yield folder


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def differences(old, new, ignored=NOT_COMPARED, where=""):
    """The values of `old`, a piece of JSON, that `new` lacks or has changed. `new` may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = {key: (old[key], new.get(key, "absent")) for key in old if key not in ignored}
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = dict(enumerate(zip(old, new, strict=True)))
    else:
        expected = pytest.approx(old, rel=TOLERANCE) if isinstance(old, float) else old
        return [] if new == expected else [f"{where} was {old!r}, and is {new!r}"]
    return [text for key, pair in pairs.items() for text in differences(*pair, ignored, f"{where}.{key}")]


def assert_same_image(old, new, as_background=0):
    """Every level of two OME-Zarr images, and their metadata, as zarr-python reads them."""
    old, new = zarr.open_group(old, mode="r"), zarr.open_group(new, mode="r")
    assert not differences(dict(old.attrs), dict(new.attrs))
    for name in old.array_keys():
        was, now = (np.where(group[name][...] == as_background, 0, group[name][...]) for group in (old, new))
        np.testing.assert_array_equal(now, was, strict=True)


def assert_same_run(old, new, changed=frozenset()):
    pd.testing.assert_frame_equal(new.objects, old.objects, rtol=TOLERANCE)
    assert_same_image(f"{old.path}/labels.ome.zarr", f"{new.path}/labels.ome.zarr")
    for mask in ("masks/stage-0.ome.zarr", "masks/stage-1.ome.zarr"):
        assert_same_image(f"{old.path}/{mask}", f"{new.path}/{mask}", AUDITED if "blocks_followed" in changed else 0)
    assert not differences(old.summary, new.summary, NOT_COMPARED | changed)
    if "missed_objects" in changed:
        assert 0 < len(new.missed) == len(new.missed.drop(columns="id").merge(old.missed))
    else:
        pd.testing.assert_frame_equal(new.missed, old.missed, rtol=TOLERANCE)


def test_every_kind_of_detector_of_the_release_is_kept(archive):
    summaries = [json.loads(path.read_text()) for path in archive.glob("runs/*/summary.json")]
    assert len(summaries) == len(cases.CASCADES)
    assert len({summary["recipe"]["stage"][-1]["detector"]["kind"] for summary in summaries}) == 12


@pytest.mark.parametrize("name", cases.CASCADES)
def test_a_stored_run_opens_whole(archive, name, tmp_path):
    result = cd.open_result(f"runs/{name}")
    result.require_whole()
    summary = result.summary
    assert len(result.objects) == result.count > 0
    assert len(result.missed) == summary["audit"]["missed_objects"]
    np.testing.assert_array_equal(result.labels, zarr.open_array(f"runs/{name}/labels.ome.zarr/0", mode="r")[...])
    assert [np.asarray(mask).sum() for mask in result.masks] == [stage["blocks_run"] for stage in summary["stages"]]
    assert cd.status(result.path)["state"] == "finished"
    page = Path(cd.write_report(result)).read_text("utf-8")
    assert f"{result.count} objects in {cases.image_of(name)}" in page
    cases.export_all(result, tmp_path / "exports")
    assert files_in(tmp_path / "exports") == files_in(archive / "exports" / name)


@pytest.mark.parametrize("name", cases.CASCADES)
def test_a_new_run_equals_the_stored_one(archive, name, client, tmp_path):
    new = cases.run_case(name, tmp_path / "out", client)
    assert_same_run(cd.open_result(f"runs/{name}"), new, CHANGED_KEYS.get(name, set()))


def test_a_stored_cohort_opens_whole_and_a_new_one_equals_it(archive, client, tmp_path):
    old, new = cd.open_cohort("cohort"), cases.run_cohort(tmp_path / "out", client)
    assert old.finished == list(cases.COHORT_IMAGES)
    pd.testing.assert_frame_equal(new.objects, old.objects)
    pd.testing.assert_frame_equal(new.images.drop(columns="seconds"), old.images.drop(columns="seconds"))
    for name, result in old.results():
        assert_same_run(result, new[name])
    assert f"{old.count} objects in 2 images" in Path(cd.write_report(old)).read_text("utf-8")
    for cohort in (old, new):
        exported = cd.export_objects(cohort, "csv", tmp_path / "table.csv", overwrite=True)
        assert exported.read_bytes() == (archive / "exports/cohort.csv").read_bytes()


def test_a_stored_run_is_not_taken_for_a_new_one(archive, client):
    """It has no checksums, so nothing shows that it answers the new run's question."""
    with pytest.raises(cd.CascadeError, match="Give a new folder"):
        cases.run_case("intensity", "runs/intensity", client)
