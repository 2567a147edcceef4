"""Each image of a cohort gets the answer that it would get alone, with its own channels, levels and mask."""

import numpy as np
import pytest
import tifffile
from helpers import pyramid, write_ome

import cascade_dask as cd
from cascade_dask.detectors import Intensity, Mask


def spots(count):
    """`count` squares on a diagonal of a noisy plane."""
    plane = np.random.default_rng(count).integers(90, 110, (512, 512)).astype(np.uint16)
    for number in range(count):
        y, x = 20 + 48 * (number % 10), 20 + 48 * (number % 10) + 16 * (number // 10)
        plane[y : y + 6, x : x + 6] = 1000
    return plane


def stained(path, **channels):
    metadata = {"axes": "CYX", "Channel": {"Name": list(channels)}, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite(path, np.stack(list(channels.values())), metadata=metadata)
    return path


@pytest.fixture
def cohort(client, tmp_path):
    def cohort(stages, images, **options):
        return cd.run_cohort(cd.Cascade(stages), images, tmp_path / "out", client=client, progress=False, **options)

    return cohort


@pytest.fixture
def swapped(tmp_path):
    return [
        stained(tmp_path / "a.ome.tif", DAPI=spots(0), GFP=spots(20)),
        stained(tmp_path / "b.ome.tif", GFP=spots(15), DAPI=spots(0)),
    ]


GFP = cd.Stage(Intensity(), threshold=500, channel="GFP", block=16)


def test_a_learned_gate_follows_its_marker_into_a_file_with_another_order(cohort, swapped, client, run, tmp_path):
    found = cohort([GFP], swapped, recall=0.99)
    assert found.images["objects"].tolist() == [20, 15]
    assert len(found["b"].summary["stages"]) == 2
    cd.save_cascade(cd.calibrate(cd.Cascade([GFP]), swapped[0], client=client, progress=False), tmp_path / "tuned.toml")
    assert run(cd.load_cascade(tmp_path / "tuned.toml"), swapped[1]).count == 15


def test_an_index_that_means_another_marker_is_refused(cohort, swapped):
    found = cohort([cd.Stage(Intensity(), threshold=500, channel=1)], swapped)
    assert found["a"].count == 20
    assert "channel 1 is DAPI here, but GFP in a" in found.failed["b"]


def test_a_tuned_gate_keeps_its_pixel_size_in_another_pyramid(client, run, tmp_path):
    halves = write_ome(tmp_path / "a.zarr", pyramid(spots(20), [2, 4], np.mean), chunks=64)
    eighths = write_ome(tmp_path / "b.zarr", pyramid(spots(15), [8, 64], np.mean), chunks=64)
    tuned = cd.calibrate(cd.Cascade([cd.Stage(Intensity(), 0, 500, block=16)]), halves, client=client, progress=False)
    first, second = run(tuned, halves), run(tuned, eighths)
    assert (first.count, second.count) == (20, 15)
    assert first.level(0).voxel_size == second.level(0).voxel_size


@pytest.mark.parametrize("recall", [None, 0.99])
@pytest.mark.parametrize("in_recipe", [False, True])
def test_a_list_gives_each_image_its_mask(cohort, tmp_path, in_recipe, recall):
    for name, rows in {"a": 240, "b": 140, "c": 50}.items():
        stained(tmp_path / f"{name}.ome.tif", DAPI=spots(0), GFP=spots(20))
        tifffile.imwrite(tmp_path / f"{name}-mask.tif", (np.indices((512, 512))[0] < rows).astype(np.uint8))
    (tmp_path / "list.csv").write_text("image,Mask\na.ome.tif,a-mask.tif\nb.ome.tif,b-mask.tif\nc.ome.tif,\n")
    gates = [cd.Stage(Mask(tmp_path / "c-mask.tif"), 1, margin=1)] if in_recipe else []
    found = cohort([*gates, GFP], tmp_path / "list.csv", recall=recall)
    assert found.images["objects"].tolist() == [10, 6, 2 if in_recipe else 20]


def test_the_options_of_an_image_may_be_given_with_the_run(cohort, run):
    stages = [cd.Stage(Intensity(), threshold=500, min_size="9 um2")]
    assert run(stages, spots(5), voxel_size=0.5, device="cpu").count == 5
    assert cohort(stages, [spots(5)], voxel_size=0.4).count == 0
