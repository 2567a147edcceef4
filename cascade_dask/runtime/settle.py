"""Scans a stage, and again with a larger halo if its real objects show that the measured one was too small."""

from collections.abc import Callable

from cascade_dask.errors import InputError
from cascade_dask.planning.layout import StagePlan
from cascade_dask.runtime.doubts import doubt
from cascade_dask.runtime.preflight import Preflight
from cascade_dask.runtime.probe import probe_again
from cascade_dask.runtime.stage import Scanned

_HALO_ROUNDS = 5


def scan_until_settled(
    preflight: Preflight, index: int, scan: Callable[[StagePlan], Scanned], save_findings: Callable[[], None]
) -> Scanned:
    """The scan of stage `index` whose halo holds. `scan` runs a plan's blocks, or resumes them."""
    scanned = _settled(preflight, index, scan, save_findings)
    if not scanned.plan.is_gate and (text := doubt(preflight.cascade.stages[index], scanned.plan, scanned.fullest)):
        preflight.tell(text)
    return scanned


def _settled(
    preflight: Preflight, index: int, scan: Callable[[StagePlan], Scanned], save_findings: Callable[[], None]
) -> Scanned:
    for _ in range(_HALO_ROUNDS):
        scanned = scan(preflight.plans[index])
        finding, fullest = preflight.findings[index], scanned.fullest
        if not (finding.doubtful and fullest and fullest.voxels):
            return scanned
        preflight.findings[index] = scanned.pool.call(
            probe_again, scanned.plan, finding, fullest, scanned.beside(fullest.block), gpu=scanned.gpu
        )
        preflight.warn()
        if preflight.findings[index].context == finding.context:
            return scanned
        scanned.journal.folder.remove(scanned.journal.name)
        save_findings()
    raise InputError(
        f"stage {index}: the detector reaches further each time it is measured, as filling holes or "
        "removing small objects can. Give a halo as large as the largest object."
    )
