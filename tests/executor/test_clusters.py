"""The files in deploy/, on real SLURM, a real gateway and a real S3 server; and checks on other people's workers."""

import importlib.resources
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from unittest import mock

import jsonschema
import numpy as np
import pandas as pd
import pytest
import services
import yaml
from helpers import blobs, cli, pyramid, wait_for, write_ome
from services import DEPLOY

import cascade_dask as cd
from cascade_dask.errors import InputError, RunError
from cascade_dask.executor.clusters.description import read_description
from cascade_dask.executor.clusters.jobqueue import job_options, walltime_seconds

MODEL = """
import os, time

def score(block, stage, log=None, pause=0):
    if log and block.shape == (8, 8):
        with open(log, "a") as file:
            print(stage, os.environ.get("SLURM_JOB_ID"), os.environ.get("CUDA_VISIBLE_DEVICES"), file=file)
        time.sleep(pause)
    return block
"""
RECIPE = """
[[stage]]
level = 1
threshold = {gate}
block = 8
halo = 0
detector = {{ kind = "function", target = "model:score", args = {{ stage = 0, log = "{log}" }} }}

[[stage]]
threshold = 1000
block = 8
halo = 0

[stage.detector]
kind = "function"
target = "model:score"
gpu = true
args = {{ stage = 1, log = "{log}", pause = {pause} }}
"""
RUN = ["recipe.toml", "a.zarr", "-o", "out", "--cluster", "slurm.toml"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(gate=1100, pause=0, log=tmp_path / "calls"):
        (tmp_path / "recipe.toml").write_text(RECIPE.format(gate=gate, pause=pause, log=log))

    monkeypatch.chdir(tmp_path)
    write_ome(tmp_path / "a.zarr", pyramid(blobs((128, 128)), [2]))
    (tmp_path / "model.py").write_text(MODEL)
    write()
    return write


@pytest.fixture
def same_as_local(run, project):
    def check(result):
        project(log="")
        local = run(cd.load_cascade("recipe.toml"), "a.zarr")
        pd.testing.assert_frame_equal(result.objects, local.objects, check_exact=True)
        np.testing.assert_array_equal(result.labels, local.labels)
        assert len(local.objects) > 20

    return check


@pytest.fixture(scope="module")
def slurm():
    if reason := services.why_no_slurm():
        pytest.skip(reason)
    with services.slurm():
        yield


def calls(tmp_path):
    return [tuple(line.split()) for line in (tmp_path / "calls").read_text().splitlines()]


def test_a_batch_job_drives_cpu_and_gpu_jobs_and_leaves_none(slurm, project, tmp_path, same_as_local):
    services.small_slurm_file("slurm.toml")
    subprocess.run(["sbatch", "--wait", DEPLOY / "slurm.sbatch", *RUN], check=True)
    (gate, cpu_job, no_gpu), (fine, gpu_job, gpu) = sorted(set(calls(tmp_path)))
    assert (gate, fine, gpu) == ("0", "1", "0")
    assert no_gpu in ("None", "NoDevFiles")
    assert int(gpu_job) > int(cpu_job)
    wait_for(lambda: not services.jobs())
    assert not list(tmp_path.glob(".dask-jobqueue*"))
    same_as_local(cd.open_result("out"))


def test_no_gpu_is_asked_for_until_blocks_are_flagged(slurm, project):
    before = set(services.jobs("-t", "all"))
    cascade = cd.load_cascade("recipe.toml")
    cd.run(cascade, "a.zarr", "out", cluster=services.small_slurm_file("slurm.toml"), until=0, progress=False)
    assert len(set(services.jobs("-t", "all")) - before) == 1


def test_workers_that_retire_or_are_cancelled_are_replaced(slurm, project, tmp_path, same_as_local):
    project(pause=0.06)
    services.small_slurm_file("slurm.toml", ["--lifetime", "5s"])
    with subprocess.Popen([sys.executable, "-m", "cascade_dask", "run", *RUN]) as driver:
        first = wait_for(lambda: [job for stage, job, _ in calls(tmp_path) if stage == "1"])[0]
        services.output("scancel", first)
        assert (
            wait_for(lambda: (status := cd.status("out"))["step"].startswith("stage 1") and status)["state"]
            == "running"
        )
    assert driver.returncode == 0
    assert len({job for stage, job, _ in calls(tmp_path) if stage == "1"}) >= 3
    assert cd.status("out")["state"] == "finished"
    same_as_local(cd.open_result("out"))


def test_sigterm_leaves_no_job(slurm, project, tmp_path):
    project(pause=600)
    services.small_slurm_file("slurm.toml")
    with subprocess.Popen([sys.executable, "-m", "cascade_dask", "run", *RUN], stderr=subprocess.PIPE) as driver:
        wait_for(lambda: calls(tmp_path)[-1][0] == "1")
        driver.send_signal(signal.SIGTERM)
        assert b"Traceback" not in driver.communicate()[1]
    assert not services.jobs("-t", "PENDING,RUNNING")
    assert "stopped: stage 1" in cli("status", "out").stdout


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"python": "/bin/false"}, RunError, "ended before a worker connected. See their logs in cascade-logs"),
        ({"queue": "nowhere"}, RunError, "slurm refused a cpu job.*nvalid partition"),
        ({"coars": 1}, InputError, "unexpected keyword argument 'coars'"),
    ],
)
def test_a_cluster_that_cannot_start_is_an_error(slurm, project, change, error, message):
    cluster = services.small_slurm_file("slurm.toml", **change)
    with pytest.raises(error, match=message):
        cd.run(cd.load_cascade("recipe.toml"), "a.zarr", "out", cluster=cluster, progress=False)
    assert not services.jobs("-t", "PENDING,RUNNING")


def test_a_gateway_with_input_and_output_on_s3(project, tmp_path, s3, same_as_local):
    import dask
    import s3fs
    from dask_gateway import Gateway

    project(log="")
    s3fs.S3FileSystem(**s3).put("a.zarr", "test/gateway/a.zarr", recursive=True)
    image, out = cd.open_image("s3://test/gateway/a.zarr", storage_options=s3), "s3://test/gateway/out"
    with services.gateway(tmp_path, "open-sesame") as address:
        login = {"gateway.address": address, "gateway.auth": {"type": "basic", "kwargs": {"password": "open-sesame"}}}
        with dask.config.set(login):
            options = {"cluster": DEPLOY / "clusters/gateway.toml", "storage_options": s3, "progress": False}
            result = cd.run(cd.load_cascade("recipe.toml"), image, out, **options)
            with Gateway() as gateway:
                assert gateway.list_clusters() == []
    assert cd.status(out, storage_options=s3)["objects"] == len(result.objects)
    same_as_local(result)


@pytest.mark.parametrize("kind", ["slurm", "pbs", "lsf", "sge"])
def test_job_scripts_ask_for_a_gpu_and_retire_before_the_limit(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    description = read_description(DEPLOY / f"clusters/{kind}.toml")
    make = getattr(importlib.import_module(f"dask_jobqueue.{kind}"), f"{kind.upper()}Job")
    more = {"use_stdin": False} if kind == "lsf" else {}
    cpu, gpu = (
        make("tcp://127.0.0.1:1", "n", **job_options(description, g), **more).job_script() for g in ("cpu", "gpu")
    )
    assert "gpu" not in cpu.lower()
    assert re.search(r"^#.*gpu", gpu, re.MULTILINE)
    assert "--resources GPU=1" in gpu
    assert "--nworkers" not in gpu
    life, stagger = map(int, re.search(r"--lifetime (\d+)s --lifetime-stagger (\d+)s", gpu).groups())
    assert 3.8 * 3600 < life + stagger < 4 * 3600 - 60


def test_time_limits_as_each_scheduler_reads_them():
    cases = {("slurm", "30"): 1800, ("slurm", "5:30"): 330, ("slurm", "1-2"): 93600, ("slurm", "1-0:5"): 86700}
    cases |= {("lsf", "5:30"): 19800, ("lsf", "30"): 1800, ("pbs", "30"): 30, ("sge", "1:02:03"): 3723}
    assert {case: walltime_seconds(*case) for case in cases} == cases


def test_the_manifest_fits_the_operators_schema_with_no_unknown_key():
    from cascade_dask.executor.clusters.kubernetes import specs

    def strict(schema):
        if isinstance(schema, dict):
            closed = {"additionalProperties": False} if isinstance(schema.get("properties"), dict) else {}
            return closed | {key: strict(value) for key, value in schema.items()}
        return schema

    crds = importlib.resources.files("dask_kubernetes") / "operator/deployment/helm/dask-kubernetes-operator/crds"
    cluster, workers = specs(read_description(DEPLOY / "clusters/kubernetes.toml"))
    shipped = list(yaml.safe_load_all((DEPLOY / "kubernetes/cluster.yaml").read_text()))
    for item in (*shipped, cluster, {"kind": "DaskWorkerGroup", "spec": {"cluster": "a", "worker": workers}}):
        schema = yaml.safe_load((crds / f"{item['kind'].lower()}.yaml").read_text())["spec"]["versions"][0]["schema"]
        validator = jsonschema.Draft4Validator(strict(schema["openAPIV3Schema"]["properties"]["spec"]))
        validator.validate(item["spec"])
        assert not validator.is_valid({**item["spec"], "wroker": {}})
    assert cluster["spec"]["scheduler"]["service"]["selector"]["dask.org/cluster-name"] == cluster["metadata"]["name"]
    assert not re.search("dask-(scheduler|worker)", str(shipped))


def test_the_container_file_copies_what_the_build_needs():
    copied = {
        name
        for line in re.findall("^COPY (.*) ", (DEPLOY / "Containerfile").read_text(), re.M)
        for name in line.split()
    }
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    assert copied == {"pyproject.toml", project["project"]["readme"], "cascade_dask"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('kind = "slrum"', "Did you mean 'slurm'"),
        ('kind = "pbs"', r"needs a \[cpu\]"),
        ('kind = "pbs"\n[cpus]', "mean 'cpu'"),
    ],
)
def test_bad_cluster_files(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_description(tmp_path / "c.toml")


@pytest.mark.parametrize(("theirs", "message"), [("2020.1", "has dask 2020.1, but needs"), (None, "lacks dask")])
def test_a_wrong_or_missing_package_is_named(run, project, monkeypatch, theirs, message):
    from distributed import Client

    original = Client.run

    def on_other_workers(self, *args, **options):
        return {worker: {**found, "dask": theirs} for worker, found in original(self, *args, **options).items()}

    with (
        mock.patch.object(Client, "run", on_other_workers),
        pytest.raises(InputError, match=f"the worker .* {message}"),
    ):
        run(cd.load_cascade("recipe.toml"), "a.zarr")


def test_workers_with_a_disk_of_their_own(run, project, tmp_path):
    """They are sent the model and its weights, and an input or output that they cannot see is named."""
    if os.geteuid() != 0 or not shutil.which("unshare"):
        pytest.skip("hiding a folder from a process needs root on Linux")
    private = tmp_path / "private"
    private.mkdir()
    shutil.copytree("a.zarr", private / "a.zarr")
    np.save(private / "mask.npy", np.eye(2))
    (private / "model.py").write_text(MODEL)
    gate = cd.Stage(cd.detectors.Mask(private / "mask.npy"), 1)
    stages = [gate, cd.Stage(cd.detectors.Function(f"{private}/model.py:score", {"stage": 1}), 0, 1000, block=16)]
    hidden = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {private} && exec "$@"', "sh"]
    with services.scheduler(1, prefix=hidden) as (address, _):
        pd.testing.assert_frame_equal(run(stages, "a.zarr", client=address).objects, run(stages, "a.zarr").objects)
        with pytest.raises(InputError, match=r"the worker .* does not see the output"):
            run(stages, "a.zarr", private / "out", client=address)
        with pytest.raises(InputError, match=r"the worker .* cannot read the image"):
            run(stages, private / "a.zarr", client=address)
