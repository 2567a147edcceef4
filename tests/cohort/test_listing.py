"""A cohort's list: every setting in it is used or refused, and no image comes twice."""

import os

import numpy as np
import pandas as pd
import pytest
from helpers import write_ome

import cascade_dask as cd
from cascade_dask.cohort.list_table import ListedImage
from cascade_dask.cohort.listing import named_images
from cascade_dask.errors import InputError


@pytest.fixture
def listed(tmp_path):
    def listed(text):
        (tmp_path / "list.csv").write_text(text, "utf-8")
        return named_images(tmp_path / "list.csv")

    return listed


@pytest.mark.parametrize(
    ("headings", "cells", "size"),
    [
        ("voxel_size", "0.5 um", [0.5]),
        ("voxelsize", "500nm", [0.5]),
        ("Voxel size (um)", "0,5", [0.5]),
        ("Voxel Size [µm]", "5 x 2 x 2", [5, 2, 2]),
        ("voxel_size_nm", "40×4×4", [0.04, 0.004, 0.004]),
        ("voxel size", "40 x 4 x 4 nm", [0.04, 0.004, 0.004]),
        ("voxel size", "5 um x 500 nm x 500 nm", [5, 0.5, 0.5]),
        ("voxel size", "(5, 2, 2)", [5, 2, 2]),
        ("voxel size", "5,2,2", [5, 2, 2]),
        ("voxel size (x, y, z)", "2x3x5", {"z": 5, "y": 3, "x": 2}),
        ("voxel size;unit", "250;nm", [0.25]),
        ("Pixel size (µm/px)", "0.25", {"y": 0.25, "x": 0.25}),
        ("microns per pixel", "0.25", {"y": 0.25, "x": 0.25}),
        ("MPP", "0.25 um/px", {"y": 0.25, "x": 0.25}),
        ("openslide.mpp-x;openslide.mpp-y", "1;2", {"y": 2, "x": 1}),
        ("Resolution", "0.5 µm", [0.5]),
        ("voxel_size_x;voxel_size_y;voxel_size_z", "1;2;3", {"z": 3, "y": 2, "x": 1}),
        ("PhysicalSizeX;PhysicalSizeY;PhysicalSizeXUnit", "1000;2;nm", {"y": 2, "x": 1}),
        ("Pixel width;Pixel height;Voxel depth", "1;2;3", {"z": 3, "y": 2, "x": 1}),
        ("pixel size;z-step (nm)", "0.5;2000", {"z": 2, "y": 0.5, "x": 0.5}),
        ("dx;dy;dz", "1;2;", {"y": 2, "x": 1}),
        ("voxel size", "x=0,5,y=1, z=2 um", {"z": 2, "y": 1, "x": 0.5}),
        ("voxel size", "NA", None),
        ("Width (pixels);SizeX;size (px);Magnification;Section thickness (um)", "900;900;900;20x;5", None),
    ],
)
def test_a_voxel_size_in_any_spelling(listed, headings, cells, size):
    assert listed(f"image;{headings}\na.tif;{cells}\n")["a"].options.get("voxel_size") == size


@pytest.mark.parametrize(
    ("headings", "cells", "message"),
    [
        ("voxel size", "0.5 x 0.5 x 2", "looks like x, y, z"),
        ("voxel size", "2 ml", "must be a length"),
        ("voxel size", "0", "must be a length"),
        ("voxel size", "y=1,y=2,x=1", "one for each axis"),
        ("z step", "2", "along z only"),
        ("mpp;pixel size", "1;2", "two voxel sizes"),
        ("resolution", "0.5", "voxel size \\(um\\)"),
        ("region", "y=0:256", "would be ignored"),
        ("ROI", "a.geojson", 'column "mask"'),
        ("Threshold", "300", "one for all"),
        ("min size (um2)", "30", "one for all"),
        ("Timepoint", "3", '"time"'),
        ("GFP channel", "1", '"channel"'),
        ("mask;mask label", "m.tif;7", "set in the recipe"),
        ("mask;Mask path", "m.tif;n.tif", "Keep one"),
        ("Image", "b.tif", "Keep one"),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused(listed, headings, cells, message):
    with pytest.raises(InputError, match=message):
        listed(f"image;{headings}\na.tif;{cells}\n")


def test_masks_and_the_options_of_opening(listed, tmp_path):
    text = 'Mask file,image,Channel,series,axes,time\nm/a.png,a.tif,GFP,2,czyx,3\n,b.tif,"1,0",,,\n'
    assert listed(text) == {
        "a": ListedImage(
            str(tmp_path / "a.tif"),
            {"channel": ["GFP"], "series": "2", "axes": "czyx", "time": 3},
            str(tmp_path / "m/a.png"),
        ),
        "b": ListedImage(str(tmp_path / "b.tif"), {"channel": [1, 0]}),
    }
    table = pd.DataFrame({"image": ["a.tif", "b.tif"], "channel": [1, None], "voxel_size": [(5, 2, 2), None]})
    assert [entry.options for entry in named_images(table).values()] == [{"channel": [1], "voxel_size": [5, 2, 2]}, {}]


def test_what_describes_the_specimen_is_ignored(listed, tmp_path):
    text = (
        "no,image,genotype,region,time,kind,Weight (g),unit\n#1,a.tif,wt,CA1,24 h,slide,21,mg\n#2,b.tif,ko,,,slide,,\n"
    )
    assert listed(text) == {name: ListedImage(str(tmp_path / f"{name}.tif"), {}) for name in "ab"}


def test_plain_paths_that_could_pass_for_a_header(listed, tmp_path):
    for name in ("slide 1.tif", "image 2.tif"):
        (tmp_path / name).touch()
    assert list(listed("slide 1.tif\nimage 2.tif\n")) == ["slide 1", "image 2"]


def test_one_image_under_two_paths_is_refused(tmp_path):
    file, store = tmp_path / "a.tif", write_ome(tmp_path / "a.zarr", [np.ones((8, 8), np.uint8)])
    file.touch()
    (tmp_path / "soft.tif").symlink_to(file)
    (tmp_path / "here").symlink_to(tmp_path)
    os.link(file, tmp_path / "hard.tif")
    others = [tmp_path / "soft.tif", tmp_path / "hard.tif", tmp_path / "here/a.tif", f"file://{file}"]
    pairs = [(file, other) for other in [*others, f"{file} + {tmp_path}/small.tif"]]
    pairs += [(store, store / "0"), (cd.open_image(store), tmp_path / "here/a.zarr/")]
    pairs.append(("https://example.org/a b.zarr", "https://EXAMPLE.org//x/../a%20b.zarr/"))
    for pair in pairs:
        with pytest.raises(InputError, match="counted twice"):
            named_images(pair)


def test_rows_may_share_a_file_if_each_picks_its_own_part(listed):
    entries = listed("image,series\na.tif,0\na.tif,1\n").values()
    assert [entry.options["series"] for entry in entries] == ["0", "1"]
    assert len(listed("image,mask\na.tif,left.png\na.tif,right.png\n")) == 2
    for text in ("image,series\na.tif,0\na.tif,\n", "image,voxel size\na.tif,1\na.tif,2\n"):
        with pytest.raises(InputError, match="counted twice"):
            listed(text)


def test_brackets_in_a_pattern_are_a_name_if_there_is_one(tmp_path):
    for path in ("x [2024]/a.tif", "x [2024]/b.tif", "x [2024]/c [1].tif", "x 2/d.tif"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    assert list(named_images(f"{tmp_path}/x [2024]/*.tif")) == ["a", "b", "c _1_"]
    assert list(named_images(f"{tmp_path}/x [2024]/[ab]*.tif")) == ["a", "b"]
    assert list(named_images(f"{tmp_path}/*/* [1].tif")) == ["c _1_"]
    assert list(named_images(f"{tmp_path}/x [0-9]/*.tif")) == ["d"]
