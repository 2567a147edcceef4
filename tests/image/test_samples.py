"""Other people's files read as their notes say, or are refused with the reason."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import tifffile

import cascade_dask as cd

BF2RAW = "bioformats2raw_legacy/bioformats-zarr"
IDR = "omezarr_idr_embl_metadata"
IMAGE_XPRESS = "metamorph/Projection-Mix_E07_s1_w189A35A04-20E3-47AD-A1F9-8065B2840EFD.tif"
NDPI = "ndpi/test3-TRITC 2 (560).ndpi"
NDTIFF = "micromanager_ndtiff/labeled_positions_1"
N5 = "n5_cosem_metadata/test.n5"

# The shape of level 0 as an array, its voxel size, and the sum of each level.
READINGS = {
    **{
        f"bdv/mri-stack-multilevel.{suffix}": ((27, 226, 186), (1e5, 1e4, 1e4), [40784917, None, None, None])
        for suffix in ("h5", "xml")
    },
    "lsm/test.lsm": ((512, 512), (0.691888,) * 2, [601635108]),
    "metamorph/MetamorphImage.tif": ((520, 696), (0.645,) * 2, [135784071]),
    IMAGE_XPRESS: ((512, 512), (1.3668,) * 2, [47623233]),
    NDPI: ((3, 4864, 3968), (0.228175,) * 2, [347751934, None, None, None]),
    **{
        f"ometiff_multifile/companion/{name}": ((5, 24, 18), None, [314466])
        for name in ("", "multifile.companion.ome", "multifile-Z1.ome.tiff", "multifile-Z4.ome.tiff")
    },
    "palette/poppies.tif": ((3, 756, 1008), None, [None]),
    "palette/shapes_lzw_palette.tif": ((3, 72, 128), None, [None]),
    f"{BF2RAW}/data.zarr": ((3, 167, 439), None, [10445323, 2557074]),
    "imaris_minimal/Minimal_IMS_File.ims": ((128, 128), (0.0546875, 0.0546875), [1439095]),
    **{f"n5_codecs/{codec}": ((4, 5), None, [190]) for codec in ("raw", "gzip", "bzip2", "xz", "blosc")},
    f"{N5}/cosem": ((129, 256, 256), (0.064,) * 3, [0]),
    f"{N5}/cosem_ms": ((260, 512, 512), (0.032,) * 3, [None] * 3),
    f"{N5}/n5v_pr": ((129, 256, 256), (1500,) * 3, [None]),
    f"{N5}/n5v_pr-ds": ((129, 256, 256), (3000,) * 3, [None]),
    **{f"{N5}/{name}": ((129, 256, 256), None, [None]) for name in ("n5v_ds", "n5v_pra", "n5v_pra-ds")},
    "n5_java/data-3.1.3.n5": ((5, 7), None, [24]),
    # Their y is in seconds.
    **{f"n5_viewer_metadata/n5_viewer_multiscale_{s}": ((20, 10), None, [0] * 3) for s in ("modern", "deprecated")},
    "ometiff_viv/multi-channel.ome.tif": ((3, 167, 439), None, [10445323]),
    "omezarr_04_fractal_plate/hcs_example.ome.zarr": ((2, 2160, 5120), (1, 0.1625, 0.1625), [None] * 5),
    "omezarr_06_draft/scale.zarr": ((27, 226, 186), (4, 3, 2), [40784917]),
    "omezarr_06_draft/sequenceScaleTranslation.zarr": ((27, 226, 186), (4, 3, 2), [40784917]),
    "omezarr_06_draft/affine.zarr/array": ((27, 226, 186), None, [40784917]),
    "omezarr_fiji/blobs.ome.zarr": ((254, 256), None, [6714936]),
    f"{IDR}/v0.4/idr0048-bioformats2raw": ((3, 1402, 5192, 2947), None, [None] * 6),
    "omezarr_labels_plates/v0.4": ((2, 8, 16, 16), (0.5,) * 3, [2025.01095998, 250.714868963]),
    "omezarr_labels_plates/v0.4/labels": ((8, 16, 16), (0.5,) * 3, [2008]),
    "omezarr_labels_plates/v0.4_hcs": ((2, 4, 8, 8), (1,) * 3, [245.586643159]),
    "omezarr_labels_plates/v0.5": ((2, 8, 16, 16), (0.5,) * 3, [2049.50532264, 264.761547685]),
    "omezarr_labels_plates/v0.5/labels/nuclei": ((8, 16, 16), (0.5,) * 3, [2010]),
    "omezarr_labels_plates/v0.5_hcs": ((2, 4, 8, 8), (1,) * 3, [257.246565819]),
    **{f"omezarr_ngffzarr/simple_{v}": ((10, 10), (0.004, 0.03), [4950, 1085, 94]) for v in ("0.4", "0.5")},
    "precomputed_infos/cseg": ((512, 2048, 2048), (0.04, 0.004, 0.004), [None] * 5),
    "precomputed_tensorstore_infos/one_channel": ((30, 20, 10), (0.005, 0.004, 0.003), [0] * 3),
    "precomputed_tensorstore_infos/two_channels": ((2, 30, 20, 10), (0.005, 0.004, 0.003), [0] * 3),
    "wsi_openslide/boxes.png": ((3, 250, 300), None, [38557530]),
    "wsi_openslide/boxes.tiff": ((3, 250, 300), None, [38557530, None, None, None]),
    "wsi_openslide/small.svs": ((3, 16, 16), (0.499, 0.499), [181482]),
    **{f"zarr3_sharded/sharding_index_location/{end}": ((16,) * 3, None, [8386560]) for end in ("start", "end")},
}
REFUSALS = {
    "czi/s_1_t_1_c_1_z_1.czi": "CZI.*Convert it",
    "dicom_wsi/sm_image.dcm": "DICOM.*Convert it",
    "lif/xz-example.lif": "LIF.*Convert it",
    "mrc/EMD-3197.map": "MRC.*Convert it",
    "nd2/cluster.nd2": "ND2.*Convert it",
    "nifti/avg152T1_LR_nifti.nii.gz": "NIfTI.*Convert it",
    **{f"mrxs/Mirax2-Fluorescence-1{end}": "MRXS.*Convert it" for end in (".mrxs", "", "/Data0000.dat")},
    **{f"vsi/{name}": "VSI.*Convert it" for name in ("", "vsi-ets-test-jpg2k.vsi", "_vsi-ets-test-jpg2k_/stack1")},
    **{
        f"{NDTIFF}/{name}": r"3 images.*0 \(Pos0\), 1 \(Pos1\), 2 \(Pos2\)"
        for name in ("", "NDTiff.index", "labeled_positions_NDTiffStack.tif")
    },
    BF2RAW: "holds data.zarr",
    N5: r"7 images.*0 \(cosem\), 1 \(cosem_ms\)",
    "omezarr_06_draft/affine.zarr": "type 'affine'",
    f"{IDR}/v0.1/idr0062-multiscale/labels/masks": "level 1 .* is float64 .* int64",
    "omezarr_idr_recorded/BR00109990_C2.zarr": "9 images.*0, 1, 2, 3, 4, 5, 6, 7, 8$",
    "omezarr_idr_recorded/10501752.zarr/labels": "lists the image 0, but does not hold it",
    "openorganelle_hela3_catalog/fibsem-uint8.json": "not an image",
    "precomputed_annotations_h01/points": "annotations_v1', which is not a volume",
    "precomputed_cloudvolume_gz/pinky40": "encoding compresso",
    "precomputed_infos/minnie65_graphene": "graphene",
    "precomputed_infos/sharded_compresso": "encoding compresso",
}


@pytest.mark.parametrize("name", READINGS)
def test_reading(shared, name):
    shape, voxel_size, sums = READINGS[name]
    image = cd.open_image(shared / "formats" / name)
    assert (image[0].shape, len(image)) == (shape, len(sums))
    assert image.levels[0].voxel_size == (voxel_size and pytest.approx(voxel_size))
    for level, total in zip(image, sums, strict=True):
        if total is not None:
            assert np.asarray(level).sum(dtype=float) == pytest.approx(total, rel=1e-10)


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal(shared, name):
    with pytest.raises(cd.CascadeError, match=REFUSALS[name]):
        cd.open_image(shared / "formats" / name)


def test_every_folder_of_samples_is_covered(shared):
    covered = {name.split("/")[0] for name in READINGS | REFUSALS}
    assert {note.parent.name for note in shared.glob("formats/*/SOURCE.md")} == covered


@pytest.mark.parametrize("folder", [IDR, "omezarr_idr_recorded"])
def test_recorded_metadata_matches_its_note(shared, folder):
    """Each image in the note is a line with its axes, then a line a level with its shape and scale."""
    note = (shared / "formats" / folder / "SOURCE.md").read_text()
    entries = re.findall(r"^- `(.+)`: version \S+; axes (.+)\n((?:  - `\S+` \[.*\n)+)", note, re.MULTILINE)
    assert len(entries) > 10
    for name, axes, lines in entries:
        if f"{folder}/{name}" in REFUSALS:
            continue
        letters = "tczyx" if "implied" in axes else [word[0] for word in axes.split(";")[0].split()]
        image = cd.open_image(shared / "formats" / folder / name)
        kept = [letters.index(axis) for axis in image.axes]
        shapes = np.array([json.loads(shape) for shape in re.findall(r"` (\[.*?\])", lines)])
        assert [list(level.shape) for level in image.levels] == shapes[:, kept].tolist()
        assert image.channels * np.prod(shapes[0, kept]) == np.prod(shapes[0])
        scales = np.array([json.loads(scale) for scale in re.findall(r"scale (\[.*?\])", lines)])
        factors = scales / scales[0] if len(scales) else np.rint(shapes[0] / shapes)
        np.testing.assert_allclose([level.factors for level in image.levels], factors[:, kept], rtol=1e-5)
        # All levels cover one field, though some files give the stage's position on level 0 only.
        assert not np.any([level.offset for level in image.levels])


def test_ndtiff_positions_are_the_pages_that_name_them(shared, tmp_path):
    (path,) = (shared / "formats" / NDTIFF).glob("*.tif")
    with tifffile.TiffFile(path) as file:
        pages = {page.tags["MicroManagerMetadata"].value["PositionName"]: page.asarray() for page in file.pages}
    assert sum(int(plane.sum()) for plane in pages.values()) == 2576507235
    for name, plane in pages.items():
        image = cd.open_image(path, series=name)
        np.testing.assert_array_equal(image[0], plane)
        assert (image.levels[0].voxel_size, len(set(map(os.path.realpath, image.paths)))) == ((1, 1), 2)
    with pytest.raises(cd.CascadeError, match=r"NDTiff\.index .* is not at hand"):
        cd.open_image(shutil.copy(path, tmp_path))


def test_lsm_names_its_channel(shared):
    assert cd.open_image(shared / "formats/lsm/test.lsm").channel_names == ("ChS1",)


@pytest.mark.parametrize(("name", "turns"), [("poppies.tif", 1), ("shapes_lzw_palette.tif", 0)])
def test_palettes_match_pillow(shared, name, turns):
    """Pillow turns a picture as its Orientation tag says. Here rows and columns are as they are stored."""
    from PIL import Image

    path = shared / "formats/palette" / name
    with path.open("rb") as file:
        theirs = np.rot90(np.asarray(Image.open(file).convert("RGB")), turns)
    np.testing.assert_array_equal(np.moveaxis(np.asarray(cd.open_image(path)[0]), 0, -1), theirs)


def test_n5_puts_x_first(shared):
    np.testing.assert_array_equal(cd.open_image(shared / "formats/n5_codecs/xz")[0], np.arange(20).reshape(5, 4).T)


def test_microns_offsets_place_the_levels(shared, tmp_path):
    info = json.loads((shared / "formats/precomputed_infos/minnie65_graphene/info").read_text())
    del info["data_dir"]
    (tmp_path / "info").write_text(json.dumps(info))
    image = cd.open_image(tmp_path)
    assert (image.origin, image.levels[0].shape) == ((14850, 30308, 26385), (13008, 131051, 192424))
    assert image.levels[1].offset == (0, 0, 2 * 13192 - 26385)
    assert image.levels[5].factors == (4, 32, 32)
    assert image.levels[5].offset == (4 * 3712 - 14850, 32 * 947 - 30308, 32 * 824 - 26385)


@pytest.mark.parametrize("folder", ["slide-cmu", "slide-tcga"])
def test_real_slides_match_openslide(shared, folder):
    import openslide

    (path,) = shared.glob(f"data/{folder}/*.svs")
    image, slide = cd.open_image(path), openslide.OpenSlide(path)
    assert [level.shape[::-1] for level in image.levels] == list(slide.level_dimensions)
    assert [level.factors for level in image.levels] == [(1, 1), (2, 2)][: len(image)]
    theirs = np.asarray(slide.read_region((900, 1000), 0, (600, 500)))[..., :3]
    np.testing.assert_allclose(np.moveaxis(np.asarray(image[0][:, 1000:1500, 900:1500]), 0, -1), theirs, atol=1)


def test_real_planes_of_mixed_bit_depth_match_pillow(shared):
    from PIL import Image

    folder = shared / "data/em/synapses"
    expected = np.stack([np.asarray(Image.open(file)) > 0 for file in sorted(folder.iterdir())])
    np.testing.assert_array_equal(np.asarray(cd.open_image(folder)[0]) > 0, expected)


def test_ilastik_axis_tags(shared):
    import h5py

    path = shared / "data/ilastik/mitocheck_2d+t/mitocheck_small_2D+t_export.h5"
    with h5py.File(path) as file:
        (txyzc,) = (dataset[()] for dataset in file.values())
    np.testing.assert_array_equal(cd.open_image(path)[0], txyzc[:, :, :, 0].transpose(3, 0, 2, 1))
