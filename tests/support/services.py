"""Real schedulers on loopback: SLURM, Dask Gateway and a bare Dask scheduler."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from unittest import mock

import psutil
from helpers import free_port, wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
BIN = Path(sys.executable).parent
HOST = socket.gethostname().split(".")[0]
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=64000 Gres=gpu:2
PartitionName=test Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def daemon(*command, **options):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def why_no_slurm():
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        return "SLURM is not installed"
    if os.geteuid() != 0:
        return "SLURM's daemons need root"
    # They bind to the address of the host's name.
    return None if socket.gethostbyname(HOST).startswith("127.") else f"{HOST} is not a name of the loopback address"


@contextlib.contextmanager
def slurm():
    """One node with two stand-ins for GPUs. While it runs, SLURM's commands in this process talk to it."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        for index, (name, device) in enumerate([("state", "null"), ("spool", "zero")]):
            (folder / name).mkdir()
            (folder / f"gpu{index}").symlink_to(f"/dev/{device}")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        (folder / "slurm.conf").write_text(
            SLURM_CONF.format(host=HOST, folder=folder, ports=[free_port(), free_port()])
        )
        settings = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        stack.enter_context(mock.patch.dict(os.environ, settings))
        subprocess.run(["mungekey", "-c", "-k", folder / "munge.key"], check=True)
        files = [
            f"--{key}={folder}/munge.{end}"
            for key, end in [("key-file", "key"), ("socket", "sock"), ("pid-file", "pid"), ("seed-file", "seed")]
        ]
        stack.enter_context(daemon("munged", "-F", *files, "--origin=127.0.0.1"))
        wait_for((folder / "munge.sock").exists)
        stack.enter_context(daemon("slurmctld", "-D"))
        stack.enter_context(daemon("slurmd", "-D"))
        wait_for(lambda: output("sinfo", "-h", "-o", "%T") == "idle")
        try:
            yield
        finally:
            for job in jobs():
                output("scancel", job)
            wait_for(lambda: not jobs())
            assert not _processes_of(folder), "a worker has outlived its job"


def _processes_of(folder):
    """The processes that this cluster's jobs started."""
    environments = ((process, process.info["environ"] or {}) for process in psutil.process_iter(["environ"]))
    return [p for p, env in environments if "SLURM_JOB_ID" in env and env.get("SLURM_CONF") == f"{folder}/slurm.conf"]


def jobs(*options):
    """The ids of the queue's jobs."""
    return output("squeue", "-h", "-o", "%i", *options).split()


def small_slurm_file(path, more_args=(), **changes):
    """The shipped cluster file, cut down to one small job of each group on loopback."""
    import tomllib

    import tomli_w

    content = tomllib.loads((DEPLOY / "clusters/slurm.toml").read_text())
    content["options"] |= {
        "scheduler_options": {"host": "127.0.0.1"},
        "worker_extra_args": ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", *more_args],
        "job_script_prologue": ["export AWS_EC2_METADATA_DISABLED=true"],
        "nanny": False,
        **changes,
    }
    for group in ("cpu", "gpu"):
        content[group] |= {"count": 1, "cores": 1, "memory": "4GB"}
    Path(path).write_text(tomli_w.dumps(content))
    return path


@contextlib.contextmanager
def gateway(folder, password):
    """The shipped gateway. Gives its address."""
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "GATEWAY_ADDRESS": address,
        "GATEWAY_PASSWORD": password,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    }
    with daemon(BIN / "dask-gateway-server", "-f", DEPLOY / "gateway/config.py", cwd=folder, env=os.environ | settings):
        wait_for(lambda: urllib.request.urlopen(f"http://{address}/api/health", timeout=2).close() or True)
        yield f"http://{address}"


@contextlib.contextmanager
def scheduler(workers, threads=1, prefix=(), **options):
    """`dask scheduler` and `dask worker`s, each after `prefix`. Gives the address and the scheduler's process."""
    from distributed import Client

    port, private = free_port(), ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    address = f"tcp://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(daemon(BIN / "dask", "scheduler", "--port", port, *private))
        for _ in range(workers):
            worker = [BIN / "dask", "worker", address, "--no-nanny", "--nthreads", threads, "--memory-limit", 0]
            stack.callback(stack.enter_context(daemon(*prefix, *worker, *private, **options)).kill)
        with Client(address, set_as_default=False, timeout=60) as client:
            client.wait_for_workers(workers, 60)
        yield address, process
