"""Servers on loopback: files with byte ranges, Google Cloud Storage, and BossDB."""

import contextlib
import http.server
import json
import re
import tempfile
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
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            query = {key: values[0] for key, values in parse_qs(parts.query).items()}
            request = types.SimpleNamespace(
                method=self.command, path=unquote(parts.path), query=query, headers=self.headers, body=sent
            )
            server.asked.append(request)
            status, body, headers = server.before(request) or answer(request)
            server.sent += len(body)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)
            self.close_connection = "Content-Length" in headers

        do_HEAD = do_POST = do_DELETE = do_GET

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
    """An answer from a folder, with index pages like Apache's."""

    def answer(request):
        path = Path(root, request.path.lstrip("/"))
        if listing and path.is_dir():
            items = [f"{item.name}/" if item.is_dir() else item.name for item in path.iterdir()]
            links = ["?C=N;O=D", "../", "/", *map(quote, items)]
            return 200, "".join(f'<a href="{link}">link</a>' for link in links).encode(), {}
        if not path.is_file():
            return missing, b"", {}
        content = path.read_bytes()
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'}
        span = request.headers.get("Range")
        if not (span and ranges):
            return 200, content, headers
        first, last = span.removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(content) - int(last), 0)
        part = content[start : int(last) + 1 if first and last else None]
        if not part:
            return 416, b"", {}
        return 206, part, headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"}

    return answer


def google(root, page_size=7):
    """An answer as Google Cloud Storage's, where each folder of `root` is a bucket.

    Objects are at their web addresses, and the JSON API lists, describes, uploads and deletes them.
    """
    download = files(root, listing=False)

    def described(bucket, file):
        return {"bucket": bucket.name, "name": file.relative_to(bucket).as_posix(), "size": str(file.stat().st_size)}

    def page(bucket, query):
        prefix, first = query.get("prefix", ""), int(query.get("pageToken", 0))
        found = {}
        for file in sorted(file for file in bucket.rglob("*") if file.is_file()):
            key = file.relative_to(bucket).as_posix()
            if key.startswith(prefix):
                name, slash, _ = key.removeprefix(prefix).partition("/")
                if slash and "delimiter" in query:
                    found[f"{prefix}{name}/"] = None
                else:
                    found[key] = described(bucket, file)
        chosen = list(found.items())[first : first + page_size]
        listing = {"kind": "storage#objects", "items": [item for _, item in chosen if item]}
        listing["prefixes"] = [key for key, item in chosen if not item]
        if first + page_size < len(found):
            listing["nextPageToken"] = str(first + page_size)
        return listing

    def upload(bucket, request):
        boundary = re.search(r'boundary="?([^";]+)', request.headers["Content-Type"])[1]
        parts = (b"\n" + request.body).split(f"\n--{boundary}".encode())[1:3]
        about, content = (part.partition(b"\n\n")[2] for part in parts)
        file = bucket / json.loads(about)["name"]
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=root, delete=False) as new:
            new.write(content)
        Path(new.name).replace(file)
        return described(bucket, file)

    def answer(request):
        if not (call := re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/([^/]+)/o/?(.*)", request.path)):
            return download(request)
        bucket = Path(root, call[1])
        file = bucket / call[2]
        if not call[2]:
            reply = upload(bucket, request) if request.method == "POST" else page(bucket, request.query)
        elif not file.is_file():
            return 404, b"", {}
        elif request.query.get("alt") == "media":
            return download(types.SimpleNamespace(path=f"{call[1]}/{call[2]}", headers=request.headers))
        elif request.method == "DELETE":
            file.unlink()
            return 204, b"", {}
        else:
            reply = described(bucket, file)
        return 200, json.dumps(reply).encode(), {"Content-Type": "application/json"}

    return answer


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
