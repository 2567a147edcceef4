"""Find sparse objects in huge microscopy images with a cascade of detectors on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cascade_dask import detectors, formats, objects, theory
    from cascade_dask.analysis.evaluation.compare import evaluate
    from cascade_dask.api import calibrate, plan, run, run_cohort
    from cascade_dask.cascade import Cascade, Stage
    from cascade_dask.errors import CascadeError, CascadeWarning
    from cascade_dask.export.write import export_objects
    from cascade_dask.image import Image
    from cascade_dask.image.opening import open_image
    from cascade_dask.pyramid.write import write_pyramid
    from cascade_dask.recipe import load_cascade, save_cascade
    from cascade_dask.report.write import write_report
    from cascade_dask.results.cohort import Cohort, open_cohort
    from cascade_dask.results.result import Result, open_result
    from cascade_dask.results.status import status
    from cascade_dask.training.train import train

__version__ = "0.1.0"

__all__ = [
    "Cascade",
    "CascadeError",
    "CascadeWarning",
    "Cohort",
    "Image",
    "Result",
    "Stage",
    "calibrate",
    "detectors",
    "evaluate",
    "export_objects",
    "formats",
    "load_cascade",
    "objects",
    "open_cohort",
    "open_image",
    "open_result",
    "plan",
    "run",
    "run_cohort",
    "save_cascade",
    "status",
    "theory",
    "train",
    "write_pyramid",
    "write_report",
]

# Names load on first use, so that `--help` and each new worker start quickly.
_HOMES = {
    "Cascade": "cascade",
    "CascadeError": "errors",
    "CascadeWarning": "errors",
    "Cohort": "results.cohort",
    "Image": "image",
    "Result": "results.result",
    "Stage": "cascade",
    "calibrate": "api",
    "evaluate": "analysis.evaluation.compare",
    "export_objects": "export.write",
    "load_cascade": "recipe",
    "open_cohort": "results.cohort",
    "open_image": "image.opening",
    "open_result": "results.result",
    "plan": "api",
    "run": "api",
    "run_cohort": "api",
    "save_cascade": "recipe",
    "status": "results.status",
    "train": "training.train",
    "write_pyramid": "pyramid.write",
    "write_report": "report.write",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
