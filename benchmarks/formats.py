"""Flagged blocks with halos from a local disk, in each format, beside the same reads by its usual client.

We keep decoded chunks and decode on every core. So each client also runs with a cache as large, where it can have one,
and on as many threads.
"""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tifffile
import writers
import zarr

import cascade_dask as cd
from benchmarks.common import WORKERS, real_data, report, scratch, share_allocator
from cascade_dask.geometry import Box

VOLUME, BLOCK, HALO = (256, 768, 768), 64, 8
SLIDE, TILE, TILE_HALO = (8192, 8192), 256, 32
CHUNK = (64, 64, 64)
CACHE_BYTES = 2**26
PASSES = 3
BLOSC = zarr.codecs.BloscCodec(cname="lz4", clevel=5, shuffle="bitshuffle")


def camera_noise(shape):
    """uint16 that compresses as a dim fluorescence image does, to about 40%."""
    return np.resize(np.random.default_rng(0).poisson(100, 2**22 + 1).astype(np.uint16), shape)


def flagged(shape, block, halo, objects, size):
    """The read boxes of the blocks that objects of `size` voxels touch, in raster order."""
    whole = Box.of(shape)
    cell = (block,) * len(shape)
    corners = np.random.default_rng(0).integers(0, np.subtract(shape, size), (objects, len(shape)))
    blocks = {box for corner in corners for box in Box.between(corner, corner + size).cells(cell).points()}
    return [Box.between(at, np.add(at, 1)).scale(cell).grow([halo]).intersect(whole) for at in sorted(blocks)]


def with_zarr(path):
    array = zarr.open_array(path, mode="r")
    return lambda box: array[box.slices]


def with_cloudvolume(path, **options):
    from cloudvolume import CloudVolume

    volume = CloudVolume(f"file://{path}", progress=False, **options)
    return lambda box: np.asarray(volume[box.slices[::-1]]).T[0]


def with_tensorstore(path, driver="zarr3", cache_bytes=0):
    import tensorstore

    spec = {"driver": driver, "kvstore": f"file://{path}/", "recheck_cached_data": False}
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    array = tensorstore.open(spec, context=context).result()
    array = array.T if driver == "n5" else array
    return lambda box: array[box.slices].read().result()


def with_tensorstore_n5(path, **options):
    """Reads N5 with tensorstore, since zarr-python 3 cannot."""
    return with_tensorstore(path / "s0", "n5", **options)


def with_h5py(path, **options):
    import h5py

    data = h5py.File(path, locking=False, **options)["DataSet/ResolutionLevel 0/TimePoint 0/Channel 0/Data"]
    return lambda box: data[box.slices]


def with_tifffile(path):
    array = zarr.open(tifffile.imread(path, aszarr=True), mode="r")
    return lambda box: array[box.slices]


def with_openslide(path, cache_bytes=None):
    import openslide

    slide = openslide.OpenSlide(path)
    if cache_bytes:
        slide.set_cache(openslide.OpenSlideCache(cache_bytes))
    return lambda box: np.asarray(slide.read_region(box.lo[::-1], 0, box.shape[::-1]))[..., :3].transpose(2, 0, 1)


def with_ours(path):
    image = cd.open_image(path)
    source = image.sources[0]
    channels = range(image.channels)
    return lambda box: source.read(box, channels)


# For each usual client, the way to read with a cache of decoded chunks. zarr-python and tifffile have no such cache.
CACHING = {
    with_zarr: ("tensorstore", functools.partial(with_tensorstore, cache_bytes=CACHE_BYTES)),
    with_cloudvolume: ("CloudVolume", functools.partial(with_cloudvolume, lru_bytes=CACHE_BYTES, lru_encoding="raw")),
    with_tensorstore_n5: ("tensorstore", functools.partial(with_tensorstore_n5, cache_bytes=CACHE_BYTES)),
    with_h5py: ("h5py", functools.partial(with_h5py, rdcc_nbytes=CACHE_BYTES)),
    with_openslide: ("OpenSlide", functools.partial(with_openslide, cache_bytes=CACHE_BYTES)),
}


def one_pass(client, path, boxes, threads):
    """The wall and CPU seconds of reading `boxes`. The image is opened anew, so caches start empty."""
    started = time.perf_counter()
    used = time.process_time()
    read = client(path)
    with ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda box: read(box).shape, boxes):
            pass
    return time.perf_counter() - started, time.process_time() - used


def best(client, path, boxes):
    """The fastest pass, on one thread or on one for each core."""
    return min(one_pass(client, path, boxes, threads) for threads in (1, WORKERS) for _ in range(PASSES))


def compare(name, path, boxes, peer_name, peer):
    clients = {peer_name: peer}
    if peer in CACHING:
        caching_name, caching = CACHING[peer]
        clients[f"{caching_name} with a cache like ours"] = caching
    ours, our_cpu = best(with_ours, path, boxes)
    for label, client in clients.items():
        for box in boxes[:: len(boxes) // 3]:
            np.testing.assert_allclose(np.squeeze(with_ours(path)(box)), client(path)(box), atol=1)
        theirs, their_cpu = best(client, path, boxes)
        figure = f"{ours:.3f} s against {theirs:.3f} s, {theirs / ours:.1f}× ({their_cpu / our_cpu:.1f}× in CPU time)"
        report(f"{name}, {len(boxes)} blocks, against {label}", figure, "2×", theirs >= 2 * ours)


def volumes():
    data = camera_noise(VOLUME)

    def as_zarr(**options):
        return lambda path: zarr.create_array(path, data=data, chunks=CHUNK, **options)

    def as_precomputed(values=data, **options):
        return lambda path: writers.cloud_volume(path, [values], chunk=CHUNK, **options)

    labels = (data[::8, ::8, ::8] // 8).astype(np.uint32).repeat(8, 0).repeat(8, 1).repeat(8, 2)
    by_zarr, by_cloudvolume = ("zarr-python", with_zarr), ("CloudVolume", with_cloudvolume)
    return {
        "Zarr 3, Blosc": (as_zarr(compressors=BLOSC), *by_zarr),
        "Zarr 3, sharded, Zstandard": (as_zarr(shards=(256, 256, 256)), *by_zarr),
        "precomputed, raw": (as_precomputed(), *by_cloudvolume),
        "precomputed, gzip": (as_precomputed(compress="gzip", compress_level=1), *by_cloudvolume),
        "precomputed, sharded": (as_precomputed(data.astype(np.uint8), sharded=True), *by_cloudvolume),
        "precomputed, JPEG": (as_precomputed(data.astype(np.uint8), encoding="jpeg"), *by_cloudvolume),
        "precomputed, segmentation": (
            as_precomputed(labels, encoding="compressed_segmentation", compress="gzip"),
            *by_cloudvolume,
        ),
        "N5, gzip": (lambda path: writers.n5(path, [data], chunk=CHUNK), "tensorstore", with_tensorstore_n5),
        "Imaris, gzip": (
            lambda path: writers.imaris(path, [data], chunk=(16, 128, 128), compression="gzip", compression_opts=2),
            "h5py",
            with_h5py,
        ),
        "TIFF, tiled, Zstandard": (
            lambda path: tifffile.imwrite(path, data, tile=(256, 256), compression="zstd"),
            "tifffile",
            with_tifffile,
        ),
    }


def slides(data):
    (real,) = data.glob("slide-cmu/*.svs")
    tissue = np.tile(tifffile.imread(real)[900:1924, 900:1400], (8, 17, 1))[: SLIDE[0], : SLIDE[1]]
    return {
        "SVS, JPEG": (lambda path: writers.svs(path, [tissue]), "OpenSlide", with_openslide),
        "Philips TIFF": (
            lambda path: writers.philips(path, [tissue, tissue[::2, ::2]], tile=512),
            "OpenSlide",
            with_openslide,
        ),
    }


def main():
    share_allocator()
    groups = [(volumes(), flagged(VOLUME, BLOCK, HALO, 20, 40))]
    if data := real_data():
        groups.append((slides(data), flagged(SLIDE, TILE, TILE_HALO, 8, 1500)))
    for cases, boxes in groups:
        for name, (write, *peer) in cases.items():
            with scratch() as folder:
                write(folder / "image")
                compare(name, folder / "image", boxes, *peer)
