"""Scenes, independent references and servers that tests share."""

import contextlib
import functools
import http.server
import io
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
import types
import urllib.request
from pathlib import Path
from unittest import mock

import numpy as np
import zarr
from scipy import ndimage
from skimage.measure import block_reduce, label
from skimage.segmentation import relabel_sequential

# Detectors travel to the in-process workers by value, but a module's state is shared with them.
state = types.SimpleNamespace()


def reference(scores, threshold=0.5, min_size=0, connectivity=None):
    """scikit-image's labels of a whole array, size-filtered and numbered in raster order."""
    labels = label(scores > threshold, connectivity=connectivity)
    labels[(np.bincount(labels.ravel()) < min_size)[labels]] = 0
    return relabel_sequential(labels)[0]


def subset(labels, ids):
    """The objects `ids` alone, renumbered in order."""
    return relabel_sequential(np.where(np.isin(labels, list(ids)), labels, 0))[0]


def blobs(shape, seed=0, sigma=2.0, share=0.08):
    """uint16 smooth noise, of which `share` lies above 1000."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), sigma)
    field = (field - np.quantile(field, 1 - share)) / (field.std() or 1)
    return np.clip(1000 + 300 * field, 0, None).astype(np.uint16)


def box_mean(block):
    """A detector with a halo of 1, whose whole numbers no rounding can move."""
    return ndimage.correlate(block.astype(np.int64), np.ones((3,) * block.ndim, np.int64)) // 3**block.ndim


def pyramid(array, factors, reduce=np.max):
    """`array`, then one level for each of `factors`, which are relative to it."""
    steps = [tuple(np.broadcast_to(factor, array.ndim).tolist()) for factor in factors]
    return [array, *(block_reduce(array, step, reduce).astype(array.dtype) for step in steps)]


def write_ome(path, levels, chunks=16, scales=None, axes=None, version="0.5", unit="micrometer", names=(), **options):
    """Write arrays as OME-Zarr with zarr-python. Entries of `levels` that are tuples become empty arrays.

    `names` are those of the channels.
    """
    shapes = [level if isinstance(level, tuple) else level.shape for level in levels]
    axes = axes or "zyx"[-len(shapes[0]) :]
    scales = scales or [[round(a / b) for a, b in zip(shapes[0], shape, strict=True)] for shape in shapes]
    kinds = {"c": {"type": "channel"}, "t": {"type": "time"}}
    multiscale = {
        "axes": [{"name": name, **kinds.get(name, {"type": "space", "unit": unit})} for name in axes],
        "datasets": [
            {"path": str(i), "coordinateTransformations": [{"type": "scale", "scale": [float(s) for s in scale]}]}
            for i, scale in enumerate(scales)
        ],
    }
    omero = {"omero": {"channels": [{"label": name} for name in names]}} if names else {}
    if version == "0.5":
        attributes = {"ome": {"version": version, "multiscales": [multiscale], **omero}}
        group = zarr.create_group(path, attributes=attributes)
        options["dimension_names"] = list(axes)
    else:
        attributes = {"multiscales": [{**multiscale, "version": version}], **omero}
        group = zarr.create_group(path, zarr_format=2, attributes=attributes)
        options["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
    for index, (level, shape) in enumerate(zip(levels, shapes, strict=True)):
        chunk = tuple(np.broadcast_to(chunks, len(shape)).tolist())
        array = group.create_array(
            str(index), shape=shape, dtype=getattr(level, "dtype", "uint8"), chunks=chunk, **options
        )
        if not isinstance(level, tuple):
            array[...] = level
    return Path(path)


def interrupted(attempt, records):
    """Call `attempt`, a run on workers in this process, and fail it once it has journalled `records` tasks.

    The result is false if it finished with no more than those.
    """
    from cascade_dask.engine.journal import Journal
    from cascade_dask.errors import RunError

    calls, write = itertools.count(), Journal.write_record

    def write_some(*args):
        if next(calls) >= records:
            raise RunError("the power is cut")
        write(*args)

    try:
        with mock.patch.object(Journal, "write_record", write_some):
            attempt()
    except RunError as error:
        if "the power is cut" not in str(error):
            raise
        return True
    return False


def cli(*args, **options):
    """Run the command line in a new process."""
    command = [sys.executable, "-m", "cascade_dask", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@contextlib.contextmanager
def serve(folder, answer=lambda path: None):
    """Serve `folder` on loopback. Gives its URL and the paths asked for; `answer` may give a status instead."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            asked.append(self.path)
            if status := answer(self.path):
                return self.send_error(status)
            file = Path(self.translate_path(self.path))
            if not file.is_file():
                return self.send_error(404)
            content = file.read_bytes()
            if span := self.headers.get("Range"):
                first, last = span.removeprefix("bytes=").split("-")
                content = content[int(first) : int(last) + 1 if last else None] if first else content[-int(last) :]
            self.send_response(206 if span else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return io.BytesIO(content)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@contextlib.contextmanager
def minio(folder):
    """A real S3 server on loopback with a bucket named "test". Gives its fsspec options."""
    import s3fs

    address = f"127.0.0.1:{free_port()}"
    key, secret = "testkey", "s3cr3t-never-shown"
    settings = {"ROOT_USER": key, "ROOT_PASSWORD": secret, "SITE_REGION": "us-east-1"}
    settings |= dict.fromkeys(["UPDATE", "CALLHOME_ENABLE", "BROWSER"], "off")
    server = subprocess.Popen(
        ["minio", "server", folder / "data", "--address", address, "--certs-dir", folder / "certs", "--quiet"],
        env=os.environ | {f"MINIO_{name}": value for name, value in settings.items()},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        wait_for(lambda: urllib.request.urlopen(f"http://{address}/minio/health/cluster", timeout=2).close() or True)
        options = {"endpoint_url": f"http://{address}", "key": key, "secret": secret}
        options["client_kwargs"] = {"region_name": "us-east-1"}
        s3fs.S3FileSystem(**options).mkdir("test")
        yield options
    finally:
        server.terminate()
        server.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=60):
    """The first true value of `condition()`. A server that is not up yet counts as false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.02)
    raise TimeoutError(condition)
