"""The pyramid command beside ngff-zarr and ome-zarr-py: whole processes, from and to a local disk.

All write five levels of sharded OME-Zarr 0.5 with the same chunks and codec. The peers have our allocator settings, and
run on as many threads and on as many processes as we have workers, of which the faster counts.
"""

import itertools
import os
import shutil
import subprocess
import sys

import zarr

from benchmarks.common import WORKERS, peak_memory, report, scratch, speed_up, timed
from benchmarks.formats import BLOSC, CHUNK, camera_noise
from cascade_dask.executor.allocator import ALLOCATOR

SHAPES = [(512, 1024, 1024), (512, 2048, 2048)]
LEVELS, SHARD = 5, (256, 256, 256)

_START = f"""
import sys, warnings, dask, dask.array as da, zarr
warnings.simplefilter("ignore")
source, out, scheduler = sys.argv[1:]
dask.config.set(num_workers={WORKERS})
if scheduler == "processes":
    from distributed import Client
    private = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=50)
    client = Client(n_workers={WORKERS}, threads_per_worker=1, memory_limit=0, **private)
data, factors = da.from_zarr(source, chunks={SHARD}), [dict.fromkeys("zyx", 2**i) for i in range(1, {LEVELS})]
codec = zarr.codecs.BloscCodec(cname="lz4", clevel=5, shuffle="bitshuffle")
"""
# Its ITK-Wasm bin shrink is slower.
_NGFF_ZARR = f"""
import ngff_zarr as nz
image = nz.to_ngff_image(data, dims=list("zyx"))
pyramid = nz.to_multiscales(image, factors, nz.Methods.DASK_BIN_SHRINK, {CHUNK}, cache=False)
nz.to_ngff_zarr(out, pyramid, version="0.5", chunks_per_shard=4, compressors=[codec])
"""
_OME_ZARR = f"""
from ome_zarr import scale, writer
options = dict(chunks={CHUNK}, shards={SHARD}, compressors=[codec])
group = zarr.create_group(out)
writer.write_image(data, group, factors, method=scale.Methods.METHOD, axes="zyx", storage_options=options)
"""
PEERS = {
    "ngff-zarr, Dask bin shrink": _NGFF_ZARR,
    "ome-zarr-py, local mean": _OME_ZARR.replace("METHOD", "LOCAL_MEAN"),
    "ome-zarr-py, nearest voxel": _OME_ZARR.replace("METHOD", "NEAREST"),
}


def write_source(path, shape):
    """Copies of one chunk file, which is quicker than encoding each."""
    array = zarr.create_array(path, shape=shape, dtype="uint16", chunks=CHUNK, compressors=BLOSC)
    array.blocks[0, 0, 0] = camera_noise(CHUNK)
    for z, y, x in list(itertools.product(*map(range, array.cdata_shape)))[1:]:
        (path / f"c/{z}/{y}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path / "c/0/0/0", path / f"c/{z}/{y}/{x}")


def ours(source, out):
    seconds, _, memory = peak_memory("pyramid", source, "-o", out, "--levels", LEVELS, "--workers", WORKERS)
    shutil.rmtree(out)
    return seconds, memory


def theirs(script, source, out, scheduler):
    command = [sys.executable, "-c", _START + script, source, out, scheduler]
    seconds, _ = timed(lambda: subprocess.run(command, check=True, env=os.environ | ALLOCATOR))
    shutil.rmtree(out)
    return seconds


def main():
    peers, peaks = PEERS, []
    for shape in SHAPES:
        with scratch() as folder:
            source, out = folder / "source.zarr", folder / "out.ome.zarr"
            write_source(source, shape)
            seconds, memory = ours(source, out)
            peaks.append(memory)
            report(
                f"pyramid of {'×'.join(map(str, shape))} uint16", f"{seconds:.1f} s, {memory / 2**20:.0f} MiB in all"
            )
            times = {}
            for name, script in peers.items():
                # ngff-zarr's writer cannot be pickled, so it has no way to run on processes.
                schedulers = ["threads"] if script is _NGFF_ZARR else ["threads", "processes"]
                each = {scheduler: theirs(script, source, out, scheduler) for scheduler in schedulers}
                times[name] = min(each.values())
                ratio = times[name] / seconds
                figure = ", ".join(f"{taken:.1f} s on {scheduler}" for scheduler, taken in each.items())
                report(f"against {name}", f"{figure}; {ratio:.1f}×", "2×", ratio >= 2)
                if len(peers) > 1:
                    speed_up(f"Pyramid: {name}", ratio, 2)
        # Only the fastest goes on to the larger volume.
        peers = {(fastest := min(times, key=times.get)): PEERS[fastest]}
    ratio = peaks[-1] / peaks[0]
    report("peak memory at four times the volume", f"{ratio:.2f}×", "flat", ratio < 1.2)
