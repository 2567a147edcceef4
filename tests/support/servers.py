"""Servers on loopback: files with byte ranges, Google's XML API, and BossDB."""

import contextlib
import html
import http.server
import json
import re
import threading
import types
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import numpy as np


@contextlib.contextmanager
def running(answer):
    """`answer(request)` gives a status, a body and headers. A function set as `.before` may answer first."""
    server = types.SimpleNamespace(asked=[], sent=0, before=lambda request: None)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            parts = urlsplit(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            query = {key: values[0] for key, values in parse_qs(parts.query).items()}
            request = types.SimpleNamespace(path=unquote(parts.path), query=query, headers=self.headers)
            server.asked.append(request)
            status, body, headers = server.before(request) or answer(request)
            server.sent += len(body)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body * (self.command != "HEAD"))
            self.close_connection = "Content-Length" in headers

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size, block_on_close = 256, False

        def handle_error(self, *_):
            pass

    with Server(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        server.host = f"127.0.0.1:{listening.server_port}"
        server.url = f"http://{server.host}"
        try:
            yield server
        finally:
            listening.shutdown()


def files(root, listing=True, missing=404, ranges=True):
    """An answer from a folder. It lists as Apache does, or as a bucket does when asked that way."""

    def answer(request):
        path = Path(root, request.path.lstrip("/"))
        if listing and "list-type" in request.query:
            return 200, _bucket_page(path, request.query), {}
        if listing and path.is_dir():
            names = ["?C=N;O=D", "../", "/", *(quote(item.name) + "/" * item.is_dir() for item in path.iterdir())]
            return 200, "".join(f'<a href="{name}">link</a>' for name in names).encode(), {}
        if not path.is_file():
            return missing, b"", {}
        content, span = path.read_bytes(), request.headers.get("Range")
        if not (span and ranges):
            return 200, content, {}
        first, last = span.removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(content) - int(last), 0)
        part = content[start : int(last) + 1 if first and last else None]
        told = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"}
        return (206, part, told) if part else (416, b"", {})

    return answer


def _bucket_page(bucket, query, size=7):
    folder, first = bucket / query.get("prefix", ""), int(query.get("continuation-token", 0))
    items = sorted(folder.iterdir()) if folder.is_dir() else []
    page = f"<NextContinuationToken>{first + size}</NextContinuationToken>" * (first + size < len(items))
    for item in items[first : first + size]:
        key = html.escape(str(item.relative_to(bucket)))
        page += (
            f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
            if item.is_dir()
            else f"<Contents><Key>{key}</Key></Contents>"
        )
    return f'<ListBucketResult xmlns="http://doc.s3.amazonaws.com/2006-03-01">{page}</ListBucketResult>'.encode()


def boss(levels, start=(0, 0, 0), token="public", status="DOWNSAMPLED", times=1, **channel):
    """An answer that follows BossDB's documented API, for col/exp/chan with an anisotropic hierarchy.

    `levels` are z, y, x from `start`. Time `t` holds them plus `t`. Levels that were not built read as zeros.
    """
    import blosc

    stop = np.add(start, levels[0].shape)
    factors = [np.array([1, 2**level, 2**level]) for level in range(len(levels))]
    named = {"description": "", "creator": "tests"}
    frame = {"name": "frame", "description": "", "voxel_unit": "nanometers"}
    for axis, a, b, size in zip("zyx", start, stop.tolist(), (40.0, 8.0, 4.0), strict=True):
        frame |= {f"{axis}_start": a, f"{axis}_stop": b, f"{axis}_voxel_size": size}
    experiment = {"coord_frame": "frame", "hierarchy_method": "anisotropic", "num_hierarchy_levels": len(levels)}
    about = {"type": "image", "datatype": levels[0].dtype.name, "base_resolution": 0, "default_time_sample": 0}
    about |= {"downsample_status": status, "sources": [], "related": [], "storage_type": "spdb", **channel}
    documents = {
        "collection/col": {"name": "col", **named},
        "collection/col/experiment/exp": {"name": "exp", **named, **experiment, "num_time_samples": times},
        "collection/col/experiment/exp/channel/chan": {"name": "chan", **named, **about},
        "coord/frame": frame,
        "downsample/col/exp/chan": {
            "status": status,
            "num_hierarchy_levels": len(levels),
            "extent": {i: (-(-stop // f))[::-1].tolist() for i, f in enumerate(factors)},
            "voxel_size": {i: (f * (40.0, 8.0, 4.0))[::-1].tolist() for i, f in enumerate(factors)},
            "cuboid_size": dict.fromkeys(range(len(levels)), (512, 512, 16)),
        },
    }

    def error(code, message):
        return code, json.dumps({"status": code, "code": 0, "message": message}).encode(), {}

    def answer(request):
        if request.headers.get("Authorization") != f"Token {token}":
            return error(403, "Missing permissions on the resource")
        path = request.path.removeprefix("/v1/").rstrip("/")
        if path in documents:
            return 200, json.dumps(documents[path]).encode(), {"Content-Type": "application/json"}
        if not (cutout := re.fullmatch(r"cutout/col/exp/chan/(\d+)((?:/\d+:\d+){3,4})", path)):
            return error(404, "The resource does not exist")
        level, spans = int(cutout[1]), np.array(re.findall(r"(\d+):(\d+)", cutout[2]), int)
        lo, hi = spans[2::-1].T
        # At every level, against the frame of level 0.
        if (lo < start).any() or (hi > stop).any() or (lo >= hi).any():
            return error(400, "Incorrect cutout arguments")
        if request.headers.get("Accept") != "application/blosc":
            return error(406, "Not acceptable")
        voxels = np.zeros(hi - lo, levels[0].dtype)
        if level == 0 or status == "DOWNSAMPLED":
            corner = start // factors[level]
            part = levels[level][tuple(map(slice, lo - corner, hi - corner))]
            voxels[tuple(map(slice, part.shape))] = part + (int(spans[3, 0]) if len(spans) > 3 else 0)
        return 200, blosc.compress(voxels.tobytes(), typesize=voxels.itemsize), {"Content-Type": "application/blosc"}

    return answer
