"""The traps of each format."""

import gzip
import json
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import servers
import tifffile
import writers as w
import zarr
from helpers import blobs, pyramid, reference, write_ome
from PIL import Image

import cascade_dask as cd
from cascade_dask.errors import InputError, RunError
from cascade_dask.geometry import Box

SCENE = blobs((20, 70, 90), share=0.01)
LEVELS = pyramid(SCENE, [(1, 2, 2)])
COLOUR = np.stack([blobs((600, 700), seed, 6) // 8 for seed in range(3)], axis=-1).astype(np.uint8)


def bright(level=0, **options):
    return cd.Stage(cd.detectors.Intensity(), level=level, threshold=1000, **options)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("encoding", "channels"), [("jpeg", 1), ("jpeg", 3), ("png", 1), ("png", 3), ("raw", 2)])
def test_precomputed_channels_and_pictures_match_cloudvolume(tmp_path, encoding, channels, sharded):
    data = np.stack([SCENE // (8 + c) for c in range(channels)], axis=-1).astype(np.uint8)
    volume = w.cloud_volume(tmp_path, [data], encoding, sharded=sharded)
    ours = cd.open_image(f"precomputed://file://{tmp_path}").read(0, Box.of(SCENE.shape))
    assert np.abs(ours - np.moveaxis(data, -1, 0).astype(int)).mean() <= 3 * (encoding == "jpeg")
    if channels < 3:  # CloudVolume writes colour pictures correctly, but scrambles them as it reads.
        np.testing.assert_array_equal(ours, np.asarray(volume[:, :, :]).T)


def test_positions_and_regions_are_in_the_volume_s_own_coordinates(tmp_path, run):
    from cloudvolume import Bbox

    offset = (100, -33, 2001)
    volume = w.cloud_volume(tmp_path / "v", LEVELS, offset=offset)
    assert cd.open_image(tmp_path / "v").levels[1].offset == (0, -1, -1)
    result = run([bright()], tmp_path / "v", region="y=-20:5,x=0:2040")
    labels = reference(SCENE, 1000)
    assert len(result.objects) == len(set(labels[:, 13:38, :39].flat) - {0}) > 1
    assert result.summary["region"] == "z=100:120,y=-20:5,x=2001:2040"
    for row in result.objects.itertuples():
        cutout = volume[Bbox((row.x_min, row.y_min, row.z_min), (row.x_max, row.y_max, row.z_max))] > 1000
        assert cutout.sum() >= row.voxels and all(side.any() for side in (cutout[0], cutout[-1], cutout[:, 0]))
        assert (row.z_um, row.y_um, row.x_um) == pytest.approx((np.array([row.z, row.y, row.x]) + 0.5) * w.VOXEL_UM)
    corners = np.array([np.argwhere(labels == n)[0] for n in range(1, labels.max() + 1)]) + offset
    scored = cd.evaluate(
        run([bright()], tmp_path / "v"), pd.DataFrame(corners, columns=list("zyx")), region="x=2001:2080"
    )
    assert scored.objects.recall == 1 and scored.objects.precision > 0.8 and scored.region.endswith("x=2001:2080")
    with pytest.raises(InputError, match="holds no voxel of z=100:120,y=-33:37,x=2001:2091"):
        run([bright()], tmp_path / "v", region="x=0:64")


def test_gzip_is_known_without_its_suffix_and_raw_voxels_that_look_like_it_are_kept(tmp_path):
    data = (SCENE // 8).astype(np.uint8)
    data[0, 0, :3] = list(gzip.compress(b"")[:3])
    w.cloud_volume(tmp_path / "raw", [data])
    w.cloud_volume(tmp_path / "copy", [data], compress="gzip")
    for file in list(tmp_path.rglob("*.gz")):
        file.rename(file.with_suffix(""))
    for name in ("raw", "copy"):
        np.testing.assert_array_equal(cd.open_image(tmp_path / name)[0], data)


@pytest.mark.parametrize("compress", ["zstd", "xz", "bz2"])
def test_cloudvolume_s_other_compressions(tmp_path, compress):
    from cloudfiles import CloudFiles

    w.cloud_volume(tmp_path, [SCENE[:8]])
    (folder,) = filter(type(tmp_path).is_dir, tmp_path.iterdir())
    for file in list(folder.iterdir()):
        content = file.read_bytes()
        file.unlink()
        CloudFiles(f"file://{folder}").put(file.name, content, compress=compress)
    assert {file.suffix for file in folder.iterdir()} == {f".{compress}"}
    np.testing.assert_array_equal(cd.open_image(tmp_path)[0], SCENE[:8])


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("write", "coarse"),
    [
        (lambda path: w.cloud_volume(path, LEVELS, compress="gzip"), "500_1000_2000/*"),
        (lambda path: w.cloud_volume(path, LEVELS, sharded=True), "500_1000_2000/*"),
        (lambda path: w.n5(path, LEVELS), "s1/*/*/*"),
        (lambda path: write_ome(path, LEVELS, shards=(32, 32, 32)), "1/c/*/*/*"),
    ],
    ids=["precomputed", "precomputed sharded", "n5", "sharded zarr"],
)
def test_a_level_that_was_never_built_fails_the_run(tmp_path, run, write, coarse, remote):
    write(tmp_path / "v")
    assert [file.unlink() for file in list((tmp_path / "v").glob(coarse))]
    with servers.running(servers.files(tmp_path)) as server, pytest.raises(RunError, match="pyramid is incomplete"):
        run([bright(1), bright()], f"{server.url}/v" if remote else tmp_path / "v")


def test_absent_chunks_are_found_inside_precomputed_shards(tmp_path):
    import tensorstore

    w.cloud_volume(tmp_path, [SCENE + 1], sharded=True, chunk=(8, 8, 64), offset=(1, 2, 3))
    tensorstore.open({"driver": "neuroglancer_precomputed", "kvstore": f"file://{tmp_path}"}).result()[
        67:, 42:50, 9:17
    ] = 0
    image = cd.open_image(tmp_path)
    boxes = list(Box.of(SCENE.shape).tiles((8, 8, 64)))
    absent = [box for box, there in zip(boxes, image.sources[0].stored(boxes, 0), strict=True) if not there]
    assert absent == [Box((8, 40, 64), (16, 48, 90))]


def test_n5_arrays_are_found_from_the_container(tmp_path):
    for name in ("em/fibsem-uint16", "labels/nucleus_seg"):
        w.n5(tmp_path / "cell.n5" / name, LEVELS)
    with pytest.raises(InputError, match=r"0 \(em\), 1 \(labels\)"):
        cd.open_image(tmp_path / "cell.n5")
    for series in ("em", "labels/nucleus_seg"):
        assert len(cd.open_image(tmp_path / "cell.n5", series=series)) == 2
    level = cd.open_image(tmp_path / "cell.n5/em/fibsem-uint16/s1")
    assert (level.levels[0].voxel_size, level.frame.units) == ((2, 1, 0.5), ("nanometer",) * 3)


def test_plates_and_series_are_chosen_without_a_listing(tmp_path):
    from ome_zarr import writer

    plate = zarr.create_group(tmp_path / "plate")
    writer.write_plate_metadata(plate, ["A", "B"], ["1"], ["A/1", "B/1"])
    zarr.create_group(tmp_path / "slide", attributes={"ome": {"version": "0.5", "bioformats2raw.layout": 3}})
    for well, fields in (("A/1", "0"), ("B/1", "01")):
        writer.write_well_metadata(plate.require_group(well), list(fields))
    for z, path in enumerate(("plate/A/1/0", "plate/B/1/0", "plate/B/1/1", "slide/0", "slide/1")):
        write_ome(tmp_path / path, [SCENE[z]], 64)
    # A bucket that cannot be listed refuses the keys that it lacks.
    with servers.running(servers.files(tmp_path, listing=False, missing=403)) as server:
        for path, series, z in (("plate", "A/1", 0), ("plate", "B/1/1", 2), ("plate/B/1", 0, 1), ("slide", 1, 4)):
            np.testing.assert_array_equal(cd.open_image(f"{server.url}/{path}", series=series)[0], SCENE[z])
        for path, series, message in (
            ("plate", None, r"0 \(A/1\), 1 \(B/1\)"),
            ("plate", "B/1", "2 fields.*B/1/0"),
            ("slide", None, "2 images.*0, 1"),
            ("slide", 2, "no series 2"),
        ):
            with pytest.raises(InputError, match=message):
                cd.open_image(f"{server.url}/{path}", series=series)


class _Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([_Trap(tmp_path / "sprung")]))
    zarr.create_array(tmp_path / "a.zarr", shape=(4,), dtype="u1", zarr_format=2, compressors={"id": "pickle"})
    (tmp_path / "a.zarr/0").write_bytes(pickle.dumps(_Trap(tmp_path / "sprung")))
    for name, message in (("a.npy", "real numbers"), ("a.zarr", "pickles")):
        with pytest.raises(InputError, match=message):
            np.asarray(cd.open_image(tmp_path / name)[0])
    assert not (tmp_path / "sprung").exists()


def test_a_sharded_codec_that_only_zarr_python_has(tmp_path):
    with pytest.warns(UserWarning):
        zarr.create_array(
            tmp_path / "a",
            data=SCENE,
            chunks=(10, 35, 45),
            shards=(20, 70, 45),
            compressors=zarr.codecs.numcodecs.LZ4(),
        )
    with servers.running(servers.files(tmp_path)) as server:
        np.testing.assert_array_equal(cd.open_image(f"{server.url}/a")[0], SCENE)


def through_openslide(path, level):
    import openslide

    slide = openslide.OpenSlide(path)
    return slide, np.asarray(slide.read_region((0, 0), level, slide.level_dimensions[level]))


@pytest.mark.parametrize("mpp", [0.5, None])
def test_svs_levels_leave_out_thumbnail_label_and_macro(tmp_path, mpp):
    w.svs(tmp_path / "a.svs", [COLOUR, COLOUR[::4, ::4]], mpp, compression="jpeg")
    image = cd.open_image(tmp_path / "a.svs")
    assert [level.factors for level in image.levels] == [(1, 1), (4, 4)]
    assert image.levels[0].voxel_size == (mpp and (mpp, mpp))
    slide, theirs = through_openslide(tmp_path / "a.svs", 0)
    assert slide.properties["openslide.vendor"] == "aperio"
    np.testing.assert_array_equal(np.moveaxis(np.asarray(image[0]), 0, -1), theirs[..., :3])


def test_philips_unscanned_tiles_are_glass_on_every_storage(tmp_path, s3):
    import s3fs

    path = tmp_path / "test_001.tif"
    w.philips(path, [COLOUR[::f, ::f] for f in (1, 2, 4, 8)], unscanned={(0, 1), (2, 3)})
    slide, theirs = through_openslide(path, 0)
    assert slide.properties["openslide.vendor"] == "philips" and not theirs[:128, 128:256, 3].any()
    s3fs.S3FileSystem(**s3).put(str(path), "test/slides/test_001.tif")
    with servers.running(servers.files(tmp_path)) as server:
        for source in (path, f"{server.url}/{path.name}", "s3://test/slides/test_001.tif"):
            image = cd.open_image(source, storage_options=s3)
            assert [level.factors[0] for level in image.levels] == list(slide.level_downsamples) == [1, 2, 4, 8]
            assert image.levels[0].voxel_size == (float(slide.properties["openslide.mpp-x"]),) * 2 == (0.25, 0.25)
            for index in (0, 3):
                theirs = through_openslide(path, index)[1]
                expected = np.where(theirs[..., 3:], theirs[..., :3], 255)
                np.testing.assert_array_equal(np.moveaxis(np.asarray(image[index]), 0, -1), expected)


def test_tiff_series_and_a_greyscale_ome_tiff(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(SCENE[0], metadata={"Name": "left"})
        file.write(SCENE[1], metadata={"Name": "right", "PhysicalSizeX": 2, "PhysicalSizeY": 3})
    with pytest.raises(InputError, match=r"0 \(left\), 1 \(right\)"):
        cd.open_image(tmp_path / "a.ome.tif")
    image = cd.open_image(tmp_path / "a.ome.tif", series="right")
    assert (image.axes, image.channels, image.levels[0].voxel_size) == (("y", "x"), 1, (3, 2))
    np.testing.assert_array_equal(image[0], SCENE[1])


@pytest.mark.parametrize("options", [{"planarconfig": "contig"}, {"planarconfig": "separate", "tile": (64, 64)}])
def test_colour_tiff_without_a_suffix(tmp_path, options):
    planar = np.moveaxis(COLOUR, -1, 0)
    tifffile.imwrite(
        tmp_path / "a", planar if "tile" in options else COLOUR, photometric="rgb", compression="zlib", **options
    )
    np.testing.assert_array_equal(cd.open_image(tmp_path / "a")[0], planar)


def _planes(folder, names):
    for z, name in enumerate(names):
        Image.fromarray(SCENE[z]).save(folder / name)


@pytest.mark.parametrize(
    "names",
    [
        ["9.png", "10.png", "11.png"],
        ["a_120_0010_CH1.tif", "a_120_0020_CH1.tif", "a_120_0030_CH1.tif"],
        ["z9.75um.tif", "z10.0um.tif", "z10.25um.tif", "z10.5um.tif", "z10.75um.tif"],
        ["1.jp2", "2.jp2"],
        [f"z{z}.tif" for z in range(-10, 10)],
        ["z-1.tif", "z0.tif", "z+1.tif"],
        ["z-0.5um.tif", "z-0.25um.tif", "z0um.tif", "z0.25um.tif", "z0.5um.tif", "z0.75um.tif", "z1um.tif"],
        ["a-1.tif", "a-2.tif", "a-3.tif"],
        ["s1.8.tif", "s1.9.tif", "s1.10.tif", "s1.11.tif"],
        ["z0.tif", "z2.tif", "z5.tif", "z7.tif"],
        ["t1001_z1.tif", "t1003_z2.tif", "t1019_z3.tif"],
    ],
)
def test_planes_are_in_natural_order(tmp_path, names):
    _planes(tmp_path, names)
    for other in ("notes.txt", "._1.tif"):
        (tmp_path / other).write_text("not a plane")
    np.testing.assert_array_equal(cd.open_image(tmp_path)[0], SCENE[: len(names)])


def test_channels_in_one_folder_are_not_stacked_as_planes(tmp_path):
    _planes(tmp_path, [f"z{z}_c{c}.tif" for c in (1, 2) for z in range(4)] + ["overview.png"])
    with pytest.raises(InputError, match=r"overview.png\), 1 \(z\*_c1.tif\), 2 \(z\*_c2.tif"):
        cd.open_image(tmp_path)
    np.testing.assert_array_equal(cd.open_image(tmp_path, series="z*_c2.tif")[0], SCENE[4:8])
    np.testing.assert_array_equal(cd.open_image(tmp_path, series="z[01]_c1*")[0], SCENE[:2])


@pytest.mark.parametrize("depths", [range(-2, 2), (0.0, 0.5, 1.0, 1.5), (1, 2, 3, 4)], ids=str)
def test_channels_are_told_from_signed_and_decimal_depths(tmp_path, depths):
    _planes(tmp_path, [f"z{z}_c{c}.tif" for c in (1, 2) for z in depths])
    np.testing.assert_array_equal(cd.open_image(tmp_path, series=1)[0], SCENE[4:8])


@pytest.mark.parametrize(
    ("depths", "message"),
    [
        ([z for z in range(21) if z % 3 != 1], "lacks planes in 7 place"),
        ([0, 2, 4, 5, 7, 9], "between z0.tif and z2.tif"),
        ([-2, -1, 1, 2], "between z-1.tif and z1.tif"),
        ([0.0, 0.5, 1.0, 2.0], r"between z1\.0.tif and z2\.0.tif"),
        ([10, 20, 40], "between z20.tif and z40.tif"),
        (["01", 1, 2], "the same number"),
    ],
)
def test_missing_planes_are_refused_unless_they_are_meant(tmp_path, depths, message):
    _planes(tmp_path, [f"z{z}.tif" for z in depths])
    for series in (None, "z*.tif", "*"):
        with pytest.raises(InputError, match=f'{message}.*" ?.*with gaps"'):
            cd.open_image(tmp_path, series=series)
    np.testing.assert_array_equal(cd.open_image(tmp_path, series="z*.tif with gaps")[0], SCENE[: len(depths)])


@pytest.mark.parametrize(
    ("name", "message"),
    [("a_ch{}", 'channels.*"cyx"'), ("T{}", 'times.*"tyx"'), ("img_channel000_position00{}_z000", "positions.*cohort")],
)
def test_files_that_count_something_else_are_not_stacked_as_depth(tmp_path, name, message):
    _planes(tmp_path, [f"{name.format(number)}.tif" for number in range(3)])
    with pytest.raises(InputError, match=message):
        cd.open_image(tmp_path)
    np.testing.assert_array_equal(cd.open_image(tmp_path, axes="zyx")[0], SCENE[:3])


def test_an_unlike_plane_is_an_error(tmp_path):
    _planes(tmp_path, ["1.tif", "2.tif", "3.tif", "4.tif"])
    tifffile.imwrite(tmp_path / "3.tif", SCENE[2, 1:])
    image = cd.open_image(tmp_path)
    with pytest.raises(InputError, match=r"3.tif is uint16 of shape \(69, 90\)"):
        np.asarray(image[0])


@pytest.mark.parametrize("suffix", ["jpg", "jp2", "png"])
def test_a_truncated_picture_is_an_error(tmp_path, suffix):
    Image.fromarray(COLOUR[:100, :100]).save(path := tmp_path / f"a.{suffix}")
    assert cd.open_image(path)[0].shape == (3, 100, 100)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match="cannot be decoded"):
        cd.open_image(path)


def test_an_animated_png_is_refused(tmp_path):
    first, *others = map(Image.fromarray, COLOUR[:40, :40].T)
    first.save(tmp_path / "a.png", save_all=True, append_images=others)
    with pytest.raises(InputError, match="animated"):
        cd.open_image(tmp_path / "a.png")


def test_the_previews_of_formats_that_cannot_be_read_are_refused(tmp_path):
    for name in ("a.mrxs", "b.vsi", "_b_/stack1/frame_t.tif", "c/c.czi", "c/c.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(COLOUR[:40, :40]).save(tmp_path / name, "TIFF" if "b" in name else "JPEG")
    (tmp_path / "IM0001").write_bytes(bytes(128) + b"DICM")
    formats = {"a.mrxs": "MRXS", "_b_/stack1": "VSI", "_b_/stack1/frame_t.tif": "VSI", "c": "CZI", "IM0001": "DICOM"}
    for name, found in formats.items():
        with pytest.raises(InputError, match=f"{found}.*Convert it"):
            cd.open_image(tmp_path / name)


def _mutations(document):
    """Copies of a JSON document in which one entry is left out, or is of another kind."""
    yield from ([], {}, None, "x", -1)
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            shorter = document.copy()
            del shorter[key]
            yield shorter
            for value in _mutations(document[key]):
                changed = document.copy()
                changed[key] = value
                yield changed


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda path: write_ome(path, [SCENE[0], SCENE[0, ::2, ::2]], 64), "zarr.json"),
        (lambda path: w.cloud_volume(path, [SCENE[:1]]), "info"),
        (lambda path: w.n5(path, [SCENE[:1]], "viewer"), "attributes.json"),
        (lambda path: w.n5(path, [SCENE[:1]]), "s0/attributes.json"),
    ],
    ids=["zarr", "precomputed", "n5 group", "n5 array"],
)
def test_malformed_metadata_is_refused_by_name(tmp_path, write, name):
    write(tmp_path / "v")
    file = tmp_path / "v" / name
    refusals = []
    for document in _mutations(json.loads(file.read_text())):
        file.write_text(json.dumps(document))
        try:
            cd.open_image(tmp_path / "v").describe()
        except InputError as error:
            refusals.append(str(error))
    assert f"{file} holds [], but must hold a JSON object" in refusals[0]
    assert all(str(tmp_path / "v") in refusal for refusal in refusals)


def test_imaris_channels_and_times(tmp_path):
    w.imaris(tmp_path / "a.ims", LEVELS, channels=2, times=3)
    image = cd.open_image(tmp_path / "a.ims", channel="stain 1")
    np.testing.assert_array_equal(image[1], [LEVELS[1] + 10 * t + 1 for t in range(3)])


def test_hdf5_datasets_are_chosen_and_a_broken_virtual_one_is_refused(tmp_path):
    w.hdf5(tmp_path / "part.h5", LEVELS)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["em/raw"], file["notes"], file["linked"] = SCENE + 1, "text", h5py.ExternalLink("part.h5", "volumes/raw")
        layout = h5py.VirtualLayout(SCENE.shape, SCENE.dtype)
        layout[:] = h5py.VirtualSource("part.h5", "volumes/raw", SCENE.shape)
        file.create_virtual_dataset("joined", layout)
    with pytest.raises(InputError, match=r"0 \(em/raw\), 1 \(joined\)"):
        cd.open_image(tmp_path / "a.h5")
    for series, expected in (("/em/raw", SCENE + 1), ("joined", SCENE), ("linked", SCENE)):
        np.testing.assert_array_equal(cd.open_image(tmp_path / "a.h5", series=series)[0], expected)
    (tmp_path / "part.h5").unlink()
    with pytest.raises(InputError, match=r"part\.h5 is not at hand"):
        cd.open_image(tmp_path / "a.h5", series="joined")
