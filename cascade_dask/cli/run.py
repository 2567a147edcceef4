"""The command `run`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from cascade_dask.cli import options as o
from cascade_dask.cli.calibrate import show_calibration
from cascade_dask.cli.output import print_json, print_table, prints_to_stderr
from cascade_dask.errors import InputError, RunError
from cascade_dask.formatting import audit_text
from cascade_dask.storage import names

if TYPE_CHECKING:
    from cascade_dask.results.cohort import Cohort
    from cascade_dask.results.result import Result


def run(
    recipe: o.Recipe,
    images: Annotated[
        list[str],
        Argument(metavar="IMAGE...", help='Paths or URLs, or a CSV that lists them. "FINE + COARSE" is one pyramid.'),
    ],
    out: Annotated[str, Option("--out", "-o", help="The output folder, local or a URL.")],
    recall: Annotated[float | None, Option(help="Calibrate first, to find this share of the dense objects.")] = None,
    audit: Annotated[
        float | None, Option(help="Check this many skipped blocks for each one run. A finished run can get more.")
    ] = None,
    dense: o.Dense = False,
    region: o.Region = None,
    until: Annotated[int | None, Option(metavar="STAGE", help="Stop after this gate; the first is 0.")] = None,
    max_blocks: Annotated[int | None, Option(help="Stop, resumably, if a stage needs more blocks.")] = None,
    overwrite: o.Overwrite = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    cluster: o.Cluster = None,
    device: o.Device = "auto",
    opening: o.ImageArguments = o.AS_STORED,
    as_json: o.Json = False,
) -> None:
    """Run a recipe on an image, or on a cohort of them. The same command resumes it."""
    import cascade_dask as cd
    from cascade_dask.cohort.listing import is_listing

    cascade = cd.load_cascade(recipe)
    if dense:
        cascade = cascade.dense()
    if dense and recall is not None:
        raise InputError("--dense runs no gate, and --recall tunes or learns one. Give one of them.")
    options: dict[str, Any] = {
        "recall": recall,
        "audit": audit,
        "region": region,
        "max_blocks": max_blocks,
        "overwrite": overwrite,
        "client": scheduler,
        "cluster": cluster,
        "workers": workers,
        "device": device,
        "storage_options": opening.storage_options,
    }
    if len(images) > 1 or is_listing(images[0]):
        if until is not None:
            raise InputError("--until shows the mask of one image; give one")
        listing = images if len(images) > 1 else images[0]
        with prints_to_stderr():
            cohort = cd.run_cohort(cascade, listing, out, opener=opening.open, **options)
        _show_cohort(cohort, as_json)
        return
    with prints_to_stderr():
        result = cd.run(cascade, opening.open(images[0]), out, until=until, **options)
    if not result.finished:
        _show_stop(result, as_json)
    elif as_json:
        print_json(result.summary)
    else:
        _show_result(result)


def _show_result(result: Result) -> None:
    summary = result.summary
    stages, audit = summary["stages"], summary["audit"]
    print(f"{result.layout.location}: {result.layout.extent_text()}\n")
    rows = []
    for index, stage in enumerate(stages):
        blocks = [stage["blocks_run"], stage["blocks_total"], stage["blocks_followed"]]
        rows.append([index, stage["level"], *blocks, stage["objects"], f"{stage['seconds']:.1f}"])
    print_table(["stage", "level", "blocks run", "of", "followed", "objects", "seconds"], rows)
    if summary["calibration"]:
        show_calibration(summary["calibration"])
        scanning = sum(stage["seconds"] for stage in stages) + (audit["seconds"] if audit else 0)
        print(f"Starting and calibrating took {summary['seconds'] - scanning:.1f} s.")
    if audit:
        print(f"\nAudit: {audit_text(audit)}", *audit["notes"], sep="\n")
        if "accepted_blocks" in audit:
            agreed = f"{audit['accepted_agreement']:.2%} of {audit['accepted_blocks']:,} sampled"
            print(f"{stages[-1]['blocks_accepted']:,} blocks were accepted; the last stage confirms {agreed}.")
    print(f"\n{summary['objects']:,} objects in {summary['seconds']:.1f} s, written to {result.path}")
    if names.REPORT in result.folder.names():
        print(f"To see them, open {result.path}/{names.REPORT}")


def _show_stop(result: Result, as_json: bool) -> None:
    stop = result.stop
    if as_json:
        print_json({"finished": False, **stop})
        return
    print(
        f"Stopped before stage {stop['stage']}, with {stop['blocks_flagged']:,} of its {stop['blocks_total']:,} blocks "
        f"flagged. Its mask is {result.path}/{stop['mask']}.\nRun again without --until to go on."
    )


def _show_cohort(cohort: Cohort, as_json: bool) -> None:
    if as_json:
        print_json({"images": cohort.rows})
    else:
        print_table(*cohort.overview())
        print(f"\nWritten to {cohort.folder}: report.html, images.csv and objects.parquet")
    if cohort.failed:
        reasons = "".join(f"\n  {name}: {error}" for name, error in cohort.failed.items())
        raise RunError(f"{len(cohort.failed)} of {len(cohort.rows)} images failed:{reasons}")
