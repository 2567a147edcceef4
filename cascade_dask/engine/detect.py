"""Chooses how a stage's scorer is run on blocks, by the form of its output: scores or boxes."""

from cascade_dask.detectors.base import Scorer
from cascade_dask.engine.detect_boxes import BoxDetection
from cascade_dask.engine.detect_scores import ScoreDetection
from cascade_dask.engine.detection import Detection
from cascade_dask.engine.layout import StagePlan
from cascade_dask.errors import RunError

__all__ = ["Detection", "detection_for"]


def detection_for(stage_plan: StagePlan, scorer: Scorer, bad_output: type[Exception] = RunError) -> Detection:
    """The `Detection` that gives the stage's kind of object what it takes."""
    detection = BoxDetection if stage_plan.stage.object_kind.takes_boxes else ScoreDetection
    return detection(stage_plan, scorer, bad_output)
