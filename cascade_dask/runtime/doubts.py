"""Signs, in a finished last stage's fullest block, that its scores are not what its threshold takes them for."""

from cascade_dask.detectors import Function, Intensity
from cascade_dask.planning.cascade import Stage
from cascade_dask.planning.layout import StagePlan
from cascade_dask.results.journal import Witness


def doubt(stage: Stage, plan: StagePlan, fullest: Witness | None) -> str | None:
    model = stage.model
    if not (fullest and fullest.voxels and isinstance(model, Function | Intensity)) or plan.bound.finds_boxes:
        return None
    mean = fullest.score_sum / fullest.voxels
    # A mask of one value, such as 255, is rightly cut at the default.
    if stage.threshold != model.threshold or mean <= 1 or mean.is_integer():
        return None
    start = f"stage {plan.bound.index}: the threshold is {stage.threshold:g}, but scores average {mean:.3g}"
    if fullest.voxels == plan.tiling.blocks.box(fullest.block).size:
        return f"{start}, and a whole block is foreground. Set the threshold."
    if fullest.score_sum.is_integer() and isinstance(model, Function):
        return f"{start}. If they are labels, those that touch count as one object unless you set instances = true."
    return None
