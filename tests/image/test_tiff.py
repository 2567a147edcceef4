"""The formats built on TIFF: their colours, sets of files, metadata and damage."""

import pickle

import imagecodecs
import numpy as np
import pytest
import servers
import tifffile
import writers as w
from PIL import Image

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.image.opening import open_marked

RANDOM = np.random.default_rng(0)
FIELDS = RANDOM.integers(1, 60000, (2, 2, 3, 40, 50), dtype=np.uint16)
PLANE = FIELDS[0, 0, 0]
INDICES = (PLANE % 256).astype(np.uint8)
COLOURS = RANDOM.integers(0, 256, (256, 3), dtype=np.uint8)
SIZES = 'PhysicalSizeZ="4" PhysicalSizeY="0.5" PhysicalSizeX="250" PhysicalSizeXUnit="nm"'


def voxels(source, **options):
    """Level 0, as a worker reads it."""
    return pickle.loads(pickle.dumps(cd.open_image(source, **options)))[0].compute(scheduler="sync")


@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 7}], ids=str)
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (PLANE, {"compression": "lzw", "predictor": True, "byteorder": ">"}),
        (PLANE.astype(np.float32), {"compression": "zlib", "predictor": True}),
        (PLANE.astype(np.int32) - 30000, {"compression": "zstd", "predictor": True}),
        (PLANE >> 4, {"bitspersample": 12}),
        (PLANE > 30000, {"compression": "packbits"}),
        (PLANE, {"compression": "png"}),
        (FIELDS[0, 0], {"compression": "lzw", "predictor": True, "photometric": "rgb", "planarconfig": "separate"}),
    ],
    ids=["lzw", "floats", "signed", "12 bits", "1 bit", "png", "planar"],
)
def test_segments_decode_to_what_was_written(tmp_path, data, options, layout):
    tifffile.imwrite(tmp_path / "a.tif", data, **options, **layout)
    np.testing.assert_array_equal(voxels(tmp_path / "a.tif"), data)


@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 8}, {"rowsperstrip": 40}], ids=str)
@pytest.mark.parametrize("compression", [None, "lzw", "packbits", "zlib", "jpeg", "jpeg2000"])
@pytest.mark.parametrize("which", [0, -1])
def test_a_short_tile_or_strip_is_an_error(tmp_path, compression, layout, which):
    tifffile.imwrite(tmp_path / "a.tif", INDICES, compression=compression, **layout)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        counts = list(file.pages[0].databytecounts)
        counts[which] = counts[which] * 4 // 5 if compression == "jpeg" else counts[which] // 8
        file.pages[0].tags["TileByteCounts" if "tile" in layout else "StripByteCounts"].overwrite(counts)
    with pytest.raises(OSError, match=r"a\.tif cannot be decoded"):
        voxels(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_palette_gives_colours_to_an_image_and_indices_to_labels(tmp_path, suffix):
    picture = Image.fromarray(INDICES)
    picture.putpalette(COLOURS.tobytes())
    for z in range(2):
        picture.save(tmp_path / f"{z}.{suffix}")
    colours = np.moveaxis(np.asarray(picture.convert("RGB")), -1, 0)
    np.testing.assert_array_equal(voxels(tmp_path / f"0.{suffix}"), colours)
    np.testing.assert_array_equal(voxels(tmp_path)[:, 1], colours)
    np.testing.assert_array_equal(open_marked(tmp_path / f"0.{suffix}")[0], INDICES)
    np.testing.assert_array_equal(open_marked(tmp_path)[0], [INDICES, INDICES])


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("paint", [(255, 255, 255), (200, 0, 0)])
def test_marks_whose_background_is_not_index_0_are_read_by_colour(tmp_path, suffix, paint):
    is_marked = INDICES > 200
    picture = Image.fromarray(np.where(is_marked, 0, 1).astype(np.uint8))
    picture.putpalette([*paint, 0, 0, 0])
    picture.save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(np.reshape(np.asarray(open_marked(path)[0]), (-1, 40, 50))[0] > 0, is_marked)
    picture.putpalette([*paint, 0, 0, 255])
    picture.save(path)
    np.testing.assert_array_equal(open_marked(path)[0], picture)


@pytest.mark.parametrize("palette", [[0, 0, 0, 255, 255, 255], [0, 0, 0, 200, 0, 0]])
def test_black_marks_on_a_transparent_entry_keep_their_alpha(tmp_path, palette):
    picture = Image.fromarray((INDICES <= 200).astype(np.uint8))
    picture.putpalette(palette)
    picture.save(tmp_path / "a.png", transparency=1)
    np.testing.assert_array_equal(open_marked(tmp_path / "a.png")[0][3] > 0, INDICES > 200)


def test_imagej_s_display_table_is_no_palette(tmp_path):
    green = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "green.tif", INDICES, imagej=True, colormap=green)
    np.testing.assert_array_equal(voxels(tmp_path / "green.tif"), INDICES)
    tifffile.imwrite(tmp_path / "colour.tif", INDICES, imagej=True, colormap=COLOURS.T.astype(np.uint16) * 257)
    np.testing.assert_array_equal(np.moveaxis(voxels(tmp_path / "colour.tif"), 0, -1), COLOURS[INDICES])


def test_aperio_s_ycbcr_matches_openslide(tmp_path):
    import openslide

    ycbcr = np.asarray(Image.fromarray(COLOURS[INDICES[:32, :32]]).convert("YCbCr"))
    tile = imagecodecs.jpeg2k_encode(ycbcr, codecformat="j2k", mct=False)
    options = {"shape": (32, 64, 3), "dtype": "u1", "tile": (32, 32), "compression": 33003, "photometric": "rgb"}
    header = "Aperio Image Library v12.0.0\n64x32 (32x32) J2K/YUV16 Q=70|AppMag = 20"
    tifffile.imwrite(tmp_path / "a.svs", iter([tile, tile]), description=header, metadata=None, **options)
    theirs = np.asarray(openslide.OpenSlide(tmp_path / "a.svs").read_region((0, 0), 0, (64, 32)))[..., :3]
    np.testing.assert_allclose(np.moveaxis(voxels(tmp_path / "a.svs"), 0, -1), theirs, atol=1)
    # Bio-Formats gives RGB the same code.
    tifffile.imwrite(tmp_path / "a.ome.tif", iter([tile, tile]), **options)
    np.testing.assert_array_equal(np.moveaxis(voxels(tmp_path / "a.ome.tif"), 0, -1)[:, :32], ycbcr)


def test_uncompressed_ycbcr_is_converted_and_lab_is_refused(tmp_path):
    picture = Image.fromarray(COLOURS[INDICES]).convert("YCbCr")
    tifffile.imwrite(tmp_path / "a.tif", np.asarray(picture), photometric="ycbcr", subsampling=(1, 1))
    np.testing.assert_allclose(np.moveaxis(voxels(tmp_path / "a.tif"), 0, -1), picture.convert("RGB"), atol=1)
    tifffile.imwrite(tmp_path / "a.tif", COLOURS[INDICES], photometric="cielab")
    with pytest.raises(InputError, match="in Lab"):
        cd.open_image(tmp_path / "a.tif")


@pytest.mark.parametrize("companion", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 2, 3), (2, 2, 1), (2, 1, 1)], ids=str)
def test_an_ome_tiff_is_whole_from_any_of_its_files(tmp_path, shape, companion):
    fields = FIELDS[tuple(map(slice, shape))]
    w.ome_set(tmp_path, fields, companion, SIZES)
    files, last = sorted(tmp_path.iterdir()), len(fields) - 1
    for path in (tmp_path, *files):
        np.testing.assert_array_equal(voxels(path, series=last), fields[last].squeeze())
        image = cd.open_image(path, series=last)
        assert image.levels[0].voxel_size == (4, 0.5, 0.25)[-len(image.axes) :]
        assert path == tmp_path or sorted(image.paths) == list(map(str, files))


@pytest.mark.parametrize("companion", [False, True])
def test_an_ome_tiff_that_lacks_a_file_is_refused_unless_it_is_not_needed(tmp_path, companion):
    w.ome_set(tmp_path, FIELDS[:1], companion)
    with servers.running(servers.files(tmp_path)) as server, pytest.raises(InputError, match="only from a disk"):
        cd.open_image(f"{server.url}/i0_c0_z0.ome.tif")
    (tmp_path / "i0_c1_z2.ome.tif").unlink()
    for path in (tmp_path, tmp_path / "i0_c0_z1.ome.tif"):
        with pytest.raises(InputError, match=r"first at c=1, z=2. The file .*i0_c1_z2.ome.tif is missing"):
            cd.open_image(path)
        np.testing.assert_array_equal(voxels(path, channel="stain 0"), FIELDS[0, 0])


def test_a_member_without_its_companion_is_refused(tmp_path):
    w.ome_set(tmp_path, FIELDS[:1, :1], companion=True)
    (tmp_path / "set.companion.ome").unlink()
    with pytest.raises(InputError, match=r"set\.companion\.ome, which is missing.*give the folder"):
        cd.open_image(tmp_path / "i0_c0_z0.ome.tif")
    np.testing.assert_array_equal(voxels(tmp_path), FIELDS[0, 0])


def test_planes_state_their_spacing_unless_some_are_skipped(tmp_path):
    sizes = {"PhysicalSizeZ": 4, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    for z in range(3):
        tifffile.imwrite(tmp_path / f"z{z}.ome.tif", FIELDS[0, 0, z], metadata=sizes)
    assert cd.open_image(tmp_path).levels[0].voxel_size == (4, 0.5, 0.25)
    assert cd.open_image(tmp_path, series="z[02]*").levels[0].voxel_size is None


@pytest.mark.parametrize("in_one_file", [False, True])
def test_micro_manager_s_positions_are_series(tmp_path, in_one_file):
    summary = {"Prefix": "a", "Positions": 2, "Channels": 2, "Slices": 3, "z-step_um": -2, "ChNames": ["DAPI", "GFP"]}
    summary["StagePositions"] = [{"Label": "left"}, {"Label": "right"}]
    for positions in [(0, 1)] if in_one_file else [(0,), (1,)]:
        planes = {(c, z, 0, at): FIELDS[at, c, z] for at in positions for c, z in np.ndindex(2, 3)}
        w.micro_manager_stack(tmp_path / f"a_MMStack_Pos{positions[0]}.ome.tif", planes, summary)
    path = tmp_path / "a_MMStack_Pos0.ome.tif"
    with pytest.raises(InputError, match=r"0 \(left\), 1 \(right\)"):
        cd.open_image(path)
    for at, name in enumerate(("left", "right")):
        np.testing.assert_array_equal(voxels(path, series=name), FIELDS[at])
    image = cd.open_image(path, series="right")
    assert (image.channel_names, image.levels[0].voxel_size) == (("DAPI", "GFP"), (2, 0.65, 0.65))
    assert sorted(image.paths) == sorted(map(str, tmp_path.iterdir()))


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"truncate": True}], ids=str)
def test_any_axis_of_tiles_or_angles_is_chosen_from(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", FIELDS, photometric="minisblack", metadata={"axes": "ARZYX"}, **options)
    np.testing.assert_array_equal(voxels(tmp_path / "a.tif", series="angle 1 position 0"), FIELDS[1, 0])


def test_a_folder_s_file_of_several_images_is_no_plane(tmp_path):
    for name in ("1.tif", "1.tif", "2.tif", "2.tif"):
        tifffile.imwrite(tmp_path / name, PLANE, append=True)
    with pytest.raises(InputError, match="must be one plane"):
        cd.open_image(tmp_path)


@pytest.mark.parametrize(("dpi", "size"), [(50800, (0.5, 0.5)), (72, None), (300, None), (1200, None)])
def test_a_resolution_by_inch_counts_unless_it_is_a_printer_s(tmp_path, dpi, size):
    tifffile.imwrite(tmp_path / "a.tif", PLANE, resolution=(dpi, dpi), resolutionunit="inch")
    assert cd.open_image(tmp_path / "a.tif").levels[0].voxel_size == size


@pytest.mark.parametrize("stated", ["ZYX", "CYX", "TYX"])
def test_an_imagej_stack_keeps_its_spacing_when_its_axes_are_given(tmp_path, stated):
    metadata = {"axes": stated, "spacing": 3, "unit": "um"}
    tifffile.imwrite(tmp_path / "a.tif", FIELDS[0, 0], imagej=True, resolution=(4, 2), metadata=metadata)
    assert cd.open_image(tmp_path / "a.tif", axes="zyx").levels[0].voxel_size == (3, 0.5, 0.25)


@pytest.mark.parametrize("markers", [("", ""), ("DNA", "CD8")])
def test_qptiff_names_its_channels(tmp_path, markers):
    dyes, root = ("DAPI", "Opal 570"), "PerkinElmer-QPI-ImageDescription"
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as file:
        for plane, dye, marker in zip(FIELDS[0, :, 0], dyes, markers, strict=True):
            names = f"<Name>{dye}</Name><Biomarker>{marker}</Biomarker>"
            xml = f'<?xml version="1.0" encoding="utf-16"?><{root}>{names}</{root}>'
            file.write(plane, description=xml, software="PerkinElmer-QPI", metadata=None)
    assert cd.open_image(tmp_path / "a.qptiff").channel_names == (markers if all(markers) else dyes)


def test_tiff_series_and_a_greyscale_ome_tiff(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(FIELDS[0, 0, 0], metadata={"Name": "left"})
        file.write(FIELDS[0, 0, 1], metadata={"Name": "right", "PhysicalSizeX": 2, "PhysicalSizeY": 3})
    with pytest.raises(InputError, match=r"0 \(left\), 1 \(right\)"):
        cd.open_image(tmp_path / "a.ome.tif")
    image = cd.open_image(tmp_path / "a.ome.tif", series="right")
    assert (image.axes, image.channels, image.levels[0].voxel_size) == (("y", "x"), 1, (3, 2))
    np.testing.assert_array_equal(image[0], FIELDS[0, 0, 1])


@pytest.mark.parametrize("options", [{"planarconfig": "contig"}, {"planarconfig": "separate", "tile": (64, 64)}])
def test_colour_tiff_without_a_suffix(tmp_path, options):
    colour = np.tile(COLOURS[INDICES], (2, 3, 1))
    planar = np.moveaxis(colour, -1, 0)
    tifffile.imwrite(
        tmp_path / "a", planar if "tile" in options else colour, photometric="rgb", compression="zlib", **options
    )
    np.testing.assert_array_equal(cd.open_image(tmp_path / "a")[0], planar)


@pytest.mark.parametrize(("z_unit", "size"), [("\\u00B5m", (3, 0.005, 0.005)), ("pixel", None)])
def test_imagej_s_z_has_a_unit_of_its_own(tmp_path, z_unit, size):
    metadata = {"axes": "ZYX", "spacing": 3, "unit": "nm", "zunit": z_unit}
    tifffile.imwrite(tmp_path / "a.tif", FIELDS[0, 0], imagej=True, resolution=(0.2, 0.2), metadata=metadata)
    assert cd.open_image(tmp_path / "a.tif").levels[0].voxel_size == size


@pytest.mark.parametrize(
    ("description", "needs_axes"),
    [
        ('{"shape": [6, 80, 100]}', False),
        ('{"shape": [6, 80, 100], "axes": "CYX"}', True),
        ("ImageJ=1.53\nimages=6\nchannels=2\nslices=4\nhyperstack=true\n", True),
    ],
    ids=["resized", "resized channels", "hyperstack"],
)
def test_a_stale_description_loses_no_page_and_stacks_no_channels(tmp_path, description, needs_axes):
    pages = FIELDS[0].reshape(6, 40, 50)
    tifffile.imwrite(path := tmp_path / "a.tif", pages, description=description, metadata=None)
    if needs_axes:
        with pytest.raises(InputError, match=r"does not match its 6 pages.*give axes"):
            cd.open_image(path)
    np.testing.assert_array_equal(voxels(path, axes="zyx" if needs_axes else None), pages)
    with pytest.raises(InputError, match="must be one plane"):
        cd.open_image(tmp_path)
