"""Writes arrays in each format, with the library that its users would. Benchmarks use these too.

Volumes are z, y, x, and `levels` run from fine to coarse.
"""

import json
import struct
import warnings
from pathlib import Path

import numpy as np
import tifffile

VOXEL_UM = (2.0, 0.5, 0.25)


def factors_of(levels):
    return [np.rint(np.divide(levels[0].shape, level.shape)).astype(int) for level in levels]


def ngff_zarr(path, levels, version="0.5", chunks=16, **options):
    """OME-Zarr from ngff-zarr, which makes its own coarser levels."""
    import ngff_zarr as nz

    scale = dict(zip("zyx", VOXEL_UM, strict=True))
    units = dict.fromkeys("zyx", "micrometer")
    image = nz.to_ngff_image(levels[0], dims=list("zyx"), scale=scale, axes_units=units)
    factors = [dict(zip("zyx", f.tolist(), strict=True)) for f in factors_of(levels)[1:]]
    pyramid = nz.to_multiscales(image, factors, nz.Methods.DASK_BIN_SHRINK, chunks, cache=False)
    nz.to_ngff_zarr(str(path), pyramid, version=version, **options)


def ome_zarr_py(path, levels, version):
    import zarr
    from ome_zarr import format, writer

    steps = [[{"type": "scale", "scale": (f * VOXEL_UM).tolist()}] for f in factors_of(levels)]
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    group = zarr.create_group(path, zarr_format=3 if version == "0.5" else 2)
    with warnings.catch_warnings(action="ignore"):
        writer.write_multiscale(
            levels, group, format.format_from_version(version), axes, steps, {"chunks": (8, 32, 32)}
        )


def old_ome_zarr(path, levels, version, **options):
    """OME-Zarr 0.1 to 0.3, which have no scales, and no longer a writer."""
    import zarr

    multiscale = {"version": version, "datasets": [{"path": str(i)} for i in range(len(levels))]}
    multiscale |= {"axes": list("zyx")} if version == "0.3" else {}
    group = zarr.create_group(path, zarr_format=2, attributes={"multiscales": [multiscale]})
    keys = {"name": "v2", "separator": "." if version == "0.1" else "/"}
    for index, level in enumerate(levels):
        data = level if version == "0.3" else level[None, None]
        chunks = (1, 1, 4, 32, 32)[-data.ndim :]
        group.create_array(str(index), data=data, chunks=chunks, chunk_key_encoding=keys, **options)


def cloud_volume(url, levels, encoding="raw", compress=False, offset=(0, 0, 0), chunk=(8, 32, 32), **options):
    """A precomputed volume. `offset` is z, y, x. Levels with four axes have channels last."""
    from cloudvolume import CloudVolume

    url = url if "://" in str(url) else f"file://{url}"
    sharded = options.pop("sharded", False)
    info = CloudVolume.create_new_info(
        num_channels=levels[0].shape[3] if levels[0].ndim == 4 else 1,
        layer_type="segmentation" if encoding == "compressed_segmentation" else "image",
        data_type=levels[0].dtype.name,
        encoding=encoding,
        resolution=[round(1000 * size) for size in VOXEL_UM[::-1]],
        voxel_offset=offset[::-1],
        volume_size=levels[0].shape[2::-1],
        chunk_size=chunk[::-1],
    )
    volume = CloudVolume(url, info=info, compress=compress, progress=False, **options)
    for factors in factors_of(levels)[1:]:
        volume.add_scale(factors[2::-1].tolist(), chunk_size=chunk[::-1])
    for scale in volume.scales if sharded else ():
        bits = {"preshift_bits": 2, "minishard_bits": 2, "shard_bits": 1}
        encodings = {"minishard_index_encoding": "gzip", "data_encoding": "gzip"}
        scale["sharding"] = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "identity", **bits, **encodings}
    volume.commit_info()
    for mip, level in enumerate(levels):
        volume.mip = mip
        data = level.swapaxes(0, 2)
        if sharded:
            _shards(volume, data.reshape(*data.shape[:3], -1))
        else:
            volume[volume.bounds] = data
    volume.mip = 0
    return volume


def _shards(volume, data):
    """Write all shards. CloudVolume's own assignment takes one at a time, and only those that are boxes."""
    from cloudfiles import CloudFiles
    from cloudvolume.datasource.precomputed.sharding import synthesize_shard_files
    from cloudvolume.lib import Bbox, xyzrange

    chunks = {}
    bounds = volume.bounds
    for corner in xyzrange(bounds.minpt, bounds.maxpt, volume.chunk_size):
        box = Bbox.clamp(Bbox(corner, corner + volume.chunk_size), bounds)
        chunks |= volume.image.make_shard_chunks(data[(box - bounds.minpt).to_slices()], box, volume.mip)
    for name, content in synthesize_shard_files(volume.image.shard_spec(volume.mip), chunks).items():
        CloudFiles(volume.meta.join(volume.cloudpath, volume.key)).put(name, content)


def n5(path, levels, style="cosem", chunk=(8, 32, 32)):
    import tensorstore

    nanometres = np.multiply(VOXEL_UM, 1000)
    group = {"pixelResolution": {"dimensions": nanometres[::-1].tolist(), "unit": "nm"}}
    for index, (level, factors) in enumerate(zip(levels, factors_of(levels), strict=True)):
        scale = nanometres * factors
        transform = {"axes": list("zyx"), "units": ["nm"] * 3, "scale": scale.tolist()}
        transform["translate"] = ((scale - nanometres) / 2).tolist()
        own = {"cosem": {"transform": transform}, "viewer": {"downsamplingFactors": factors[::-1].tolist()}}
        metadata = {"blockSize": chunk[::-1], "compression": {"type": "gzip", "level": 1}, **own.get(style, {})}
        spec = {"driver": "n5", "kvstore": f"file://{path}/s{index}/", "metadata": metadata}
        tensorstore.open(spec, create=True, shape=level.shape[::-1], dtype=level.dtype).result().write(level.T).result()
        if style == "cosem":
            group.setdefault("multiscales", [{"datasets": []}])[0]["datasets"].append(
                {"path": f"s{index}", **own[style]}
            )
        if style == "scales":
            group.setdefault("scales", []).append(factors[::-1].tolist())
    Path(path, "attributes.json").write_text(json.dumps(group))


def imaris(path, levels, channels=1, times=1, chunk=(8, 32, 32), **compression):
    """A file in ImarisWriter's layout. Time `t` of channel `c` holds the levels plus `10 * t + c`."""
    import h5py

    def note(group, **values):
        group.attrs.update({key: np.frombuffer(str(value).encode(), "S1") for key, value in values.items()})

    with h5py.File(path, "w") as file:
        for index, level in enumerate(levels):
            for t, c in np.ndindex(times, channels):
                group = file.create_group(f"DataSet/ResolutionLevel {index}/TimePoint {t}/Channel {c}")
                padding = [(0, -n % size) for n, size in zip(level.shape, chunk, strict=True)]
                data = np.pad(level + (10 * t + c), padding, constant_values=np.iinfo(level.dtype).max)
                group.create_dataset("Data", data=data, chunks=chunk, **(compression or {"compression": "gzip"}))
                note(group, **{f"ImageSize{axis}": n for axis, n in zip("ZYX", level.shape, strict=True)})
        ends = np.multiply(levels[0].shape, VOXEL_UM)[::-1]
        extents = {f"ExtMin{i}": 0 for i in range(3)} | {f"ExtMax{i}": end for i, end in enumerate(ends)}
        note(file.create_group("DataSetInfo/Image"), Unit="um", **extents)
        for c in range(channels):
            note(file.create_group(f"DataSetInfo/Channel {c}"), Name=f"stain {c}\0")


def hdf5(path, levels, **options):
    import h5py

    with h5py.File(path, "w") as file:
        file.create_dataset("volumes/raw", data=levels[0], **options).attrs["element_size_um"] = VOXEL_UM


def ome_tiff(path, levels, **options):
    """An OME-TIFF of the levels that keep every plane, since its pyramid cannot shrink z."""
    levels = [level for level in levels if len(level) == len(levels[0])]
    sizes = {f"PhysicalSize{axis}": size for axis, size in zip("ZYX", VOXEL_UM, strict=True)}
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(levels[0], subifds=len(levels) - 1, metadata={"axes": "ZYX", **sizes}, **options)
        for level in levels[1:]:
            file.write(level, subfiletype=1, **options)


def imagej(path, levels, **options):
    metadata = {"axes": "ZYX", "spacing": VOXEL_UM[0], "unit": "um"}
    resolution = (1 / VOXEL_UM[2], 1 / VOXEL_UM[1])
    tifffile.imwrite(path, levels[0], imagej=True, resolution=resolution, metadata=metadata, **options)


def planes(path, levels, suffix="tif", **options):
    """A folder of planes, numbered without padding, so that alphabetical order is wrong."""
    from PIL import Image

    path.mkdir()
    for z, plane in enumerate(levels[0]):
        file = path / f"brain 7_z{z + 1}.{suffix}"
        if suffix == "tif":
            tifffile.imwrite(file, plane, **options)
        else:
            Image.fromarray(plane).save(file)


def svs(path, levels, mpp=0.5, tile=240, compression="jpeg"):
    """An Aperio slide. Levels are y, x, colour."""
    header = "Aperio Image Library v12.0.0\n{1}x{0} (" + f"{tile}x{tile}) JPEG/RGB Q=90|AppMag = 20"
    header += f"|MPP = {mpp}" if mpp else ""
    options = {"photometric": "rgb", "metadata": None}
    with tifffile.TiffWriter(path) as file:
        for index, level in enumerate(levels):
            text = header.format(*level.shape)
            file.write(level, tile=(tile, tile), compression=compression, description=text, **options)
            if index == 0:
                file.write(level[::16, ::16], description=text, **options)
        for name, kind in (("label", 1), ("macro", 9)):
            text = f"Aperio Image Library v12.0.0\n{name} 32x32"
            file.write(levels[0][:32, :32], description=text, subfiletype=kind, **options)


def philips(path, levels, unscanned=(), mpp=0.25, tile=128):
    """A Philips slide as in CAMELYON16: halved levels padded to whole tiles. Level 0 lacks the tiles `unscanned`."""

    def attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def spacing(size):
        return attribute("DICOM_PIXEL_SPACING", f'"{size / 1e3:.6g}" "{size / 1e3:.6g}"')

    def array(kind, items):
        return (
            "<Array>" + "".join(f'<DataObject ObjectType="{kind}">{item}</DataObject>' for item in items) + "</Array>"
        )

    # The levels' own spacings are rounded.
    rounded = array("PixelDataRepresentation", [spacing(round(mpp, 1) * 2**i) for i in range(len(levels))])
    scan = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing(mpp)
    scan += attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", rounded)
    scans = attribute("PIM_DP_SCANNED_IMAGES", array("DPScannedImage", [scan]))
    xml = f'<?xml version="1.0" encoding="UTF-8" ?><DataObject ObjectType="DPUfsImport">{scans}</DataObject>'
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for index, level in enumerate(levels):
            level = np.pad(level, [(0, -n % tile) for n in level.shape[:2]] + [(0, 0)], constant_values=255)
            tiles = (
                None if index == 0 and (y, x) in unscanned else level[y * tile :, x * tile :][:tile, :tile]
                for y, x in np.ndindex(level.shape[0] // tile, level.shape[1] // tile)
            )
            file.write(
                tiles,
                shape=level.shape,
                dtype=level.dtype,
                tile=(tile, tile),
                compression="jpeg",
                photometric="rgb",
                software="Philips DP v1.0",
                description=f"level={index} mag=40 quality=80" if index else xml,
                subfiletype=int(index > 0),
                metadata=None,
            )


def ome_set(folder, voxels, companion=False, sizes="", **options):
    """An OME-TIFF with a file for each plane. `voxels` is images, c, z, y, x. Metadata is in each or a `companion`."""
    folder.mkdir(exist_ok=True)
    _, channels, depth, height, width = voxels.shape
    names = {index: "i{}_c{}_z{}.ome.tif".format(*index) for index in np.ndindex(voxels.shape[:3])}

    def document(own, content):
        schema = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
        return f'<?xml version="1.0"?><OME xmlns="{schema}" UUID="urn:uuid:{own}">{content}</OME>'

    whole = ""
    for image in range(len(voxels)):
        whole += (
            f'<Image ID="Image:{image}" Name="field {image}"><Pixels ID="Pixels:{image}" DimensionOrder="XYZCT" '
            f'Type="{voxels.dtype}" SizeX="{width}" SizeY="{height}" SizeZ="{depth}" SizeC="{channels}" SizeT="1" '
            f"{sizes}>"
        )
        whole += "".join(f'<Channel ID="Channel:{image}:{c}" Name="stain {c}"/>' for c in range(channels))
        for c, z in np.ndindex(channels, depth):
            name = names[image, c, z]
            whole += f'<TiffData FirstC="{c}" FirstZ="{z}" IFD="0" PlaneCount="1">'
            whole += f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
        whole += "</Pixels></Image>"
    pointer = '<BinaryOnly MetadataFile="set.companion.ome" UUID="urn:uuid:set"/>'
    if companion:
        (folder / "set.companion.ome").write_text(document("set", whole))
    for index, name in names.items():
        xml = document(name, pointer if companion else whole)
        tifffile.imwrite(folder / name, voxels[index], description=xml, metadata=None, **options)


def micro_manager_stack(path, planes, summary):
    """An image stack in Micro-Manager's layout. `planes` maps channel, slice, frame and position to uint16."""
    text = json.dumps({"MicroManagerVersion": "2.0", "Frames": 1, **summary}).encode()
    note = json.dumps({"PixelSizeUm": 0.65}).encode() + b"\0"
    body = bytearray(40) + text + bytes(len(text) % 2)
    first = len(body)
    index_map = b""
    for number, (place, plane) in enumerate(planes.items(), start=1):
        index_map += struct.pack("<5I", *place, len(body))
        pixels_at = len(body) + 162  # Thirteen tags.
        note_at = pixels_at + plane.nbytes
        height, width = plane.shape
        numbers = {256: width, 257: height, 258: 16, 259: 1, 262: 1, 273: pixels_at, 274: 1, 277: 1, 278: height}
        numbers |= {279: plane.nbytes, 284: 1, 296: 1}
        body += struct.pack("<H", 13) + b"".join(struct.pack("<HHII", tag, 4, 1, n) for tag, n in numbers.items())
        body += struct.pack("<HHII", 51123, 2, len(note), note_at)
        body += struct.pack("<I", 0 if number == len(planes) else note_at + len(note))
        body += plane.astype("<u2").tobytes() + note
    header = (b"II", 42, first, 54773648, len(body), 483765892, 0, 99384722, 0, 2355492, len(text))
    body[:40] = struct.pack("<2sH9I", *header)
    Path(path).write_bytes(body + struct.pack("<II", 3453623, len(planes)) + index_map)


def big_data_viewer(path, views, tiles=None):
    """A BigDataViewer data set. `views` is times, setups, z, y, x, of uint16. `tiles` has each setup's tile.

    `path` is the XML's. As in a partitioned data set, each time point lies in a file of its own.
    """
    import h5py

    times, count, *shape = views.shape
    if tiles is None:
        tiles = [0] * count
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        for t, setup in np.ndindex(times, count):
            group, part = f"t{t:05d}/s{setup:02d}", f"part-{t}.h5"
            with h5py.File(path.parent / part, "a") as partition:
                for level, voxels in enumerate((views[t, setup], views[t, setup, :, ::2, ::2])):
                    partition.create_dataset(f"{group}/{level}/cells", data=voxels.view(np.int16), chunks=(2, 8, 8))
            file[group] = h5py.ExternalLink(part, group)
        for setup in range(count):
            file[f"s{setup:02d}/resolutions"] = [[1.0, 1.0, 1.0], [2.0, 2.0, 1.0]]
    setups = "".join(
        f"<ViewSetup><id>{setup}</id><size>{' '.join(map(str, shape[::-1]))}</size>"
        f"<voxelSize><unit>µm</unit><size>{' '.join(map(str, VOXEL_UM[::-1]))}</size></voxelSize>"
        f"<attributes><channel>{tiles[:setup].count(tile)}</channel><tile>{tile}</tile></attributes></ViewSetup>"
        for setup, tile in enumerate(tiles)
    )
    channels = "".join(f"<Channel><id>{c}</id><name>stain {c}</name></Channel>" for c in range(count))
    places = "".join(f'<ViewRegistration timepoint="{t}" setup="{s}"/>' for t, s in np.ndindex(times, count))
    path.write_text(
        '<SpimData version="0.2"><BasePath type="relative">.</BasePath><SequenceDescription>'
        f'<ImageLoader format="bdv.hdf5"><hdf5 type="relative">{path.stem}.h5</hdf5></ImageLoader>'
        f'<ViewSetups>{setups}<Attributes name="channel">{channels}</Attributes></ViewSetups></SequenceDescription>'
        f"<ViewRegistrations>{places}</ViewRegistrations></SpimData>",
        encoding="utf-8",
    )
