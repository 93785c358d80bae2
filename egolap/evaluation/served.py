"""How far the chunk that `serve` would send is from the recorded motion, beside standing still."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap import control
from egolap.config.model import CHUNK_STEPS
from egolap.data import windows
from egolap.data.dataset import Sample
from egolap.data.processor import Processor
from egolap.errors import JobError

EXECUTED_STEPS = CHUNK_STEPS // 3  # a robot follows about this much of a chunk before it asks for the next
POSE_ERRORS = ("error_cm", "chunk_error_cm", "error_deg", "chunk_error_deg")
JOINT_ERRORS = ("joint_error_deg", "chunk_joint_error_deg")
ERRORS = (*POSE_ERRORS, *JOINT_ERRORS)
LEADING_ERRORS = {"error_cm": " cm", "joint_error_deg": "°"}  # by which a policy is judged, with their units
COUNTS = ("gripper_changes", "caught_changes", "false_changes")
Measures = dict[str, np.ndarray]  # one value for each observation: NaN if it does not apply, as to another robot's
Motion = Float[np.ndarray, "steps arms size"]


def measure(
    processor: Processor, samples: Sequence[Sample], chunks: Sequence[Float[np.ndarray, "rows size"]]
) -> Measures:
    """Measure the expert's normalised `chunks` against their samples. The errors of standing still begin `still_`."""
    rows = []
    for sample, chunk in zip(samples, chunks, strict=True):
        recorded, served = (_by_arm(sample, each) for each in (sample.actions, _as_served(processor, sample, chunk)))
        errors = joint_errors if sample.joints else pose_errors
        still = {f"still_{name}": error for name, error in errors(np.zeros_like(recorded), recorded).items()}
        rows.append(errors(served, recorded) | gripper_counts(served, recorded, sample.grippers) | still)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}


def joint_errors(served: Motion, recorded: Motion) -> dict[str, float]:
    """The mean angle between the joints, over the executed steps and over the whole chunk."""
    degrees = np.degrees(np.abs(served - recorded)[..., :-1])
    return {"joint_error_deg": degrees[:EXECUTED_STEPS].mean(), "chunk_joint_error_deg": degrees.mean()}


def pose_errors(served: Motion, recorded: Motion) -> dict[str, float]:
    """The mean distance and angle between the tools' poses, over the executed steps and over the whole chunk."""
    offsets = served[..., :3] - recorded[..., :3]
    centimetres = 100 * np.linalg.norm(offsets, axis=-1)
    ours, theirs = (Rotation.from_euler("xyz", motion[..., 3:6].reshape(-1, 3)) for motion in (served, recorded))
    degrees = np.degrees((theirs.inv() * ours).magnitude()).reshape(centimetres.shape)
    return {
        "error_cm": centimetres[:EXECUTED_STEPS].mean(),
        "chunk_error_cm": centimetres.mean(),
        "error_deg": degrees[:EXECUTED_STEPS].mean(),
        "chunk_error_deg": degrees.mean(),
    }


def gripper_counts(served: Motion, recorded: Motion, open_now: Sequence[bool | None]) -> dict[str, int]:
    """Count the grippers that open or close within the chunk: as recorded, as served too, and as served only."""
    ours, theirs = (((motion[..., -1] >= 0.5) != open_now).any(axis=0) for motion in (served, recorded))
    return {
        "gripper_changes": theirs.sum(),
        "caught_changes": (ours & theirs).sum(),
        "false_changes": (ours & ~theirs).sum(),
    }


def mean(values: np.ndarray) -> float:
    """A measure's mean, over the observations to which it applies."""
    return float(np.nanmean(values))


def summarise(measures: Measures) -> dict[str, Any]:
    """The mean errors, the share of gripper changes that are caught, and the share of served ones that are false."""
    errors = [name for name in ERRORS if name in measures]
    if not errors:
        return {}
    recorded, caught, false = (int(measures[name].sum()) for name in COUNTS)
    return {
        **{name: mean(measures[name]) for name in errors},
        "gripper_caught": caught / recorded if recorded else None,
        "gripper_false": false / (caught + false) if caught + false else None,
        **{f"still_{name}": mean(measures[f"still_{name}"]) for name in errors},
    }


def _as_served(processor: Processor, sample: Sample, chunk: np.ndarray) -> Float[np.ndarray, "steps action"]:
    """What a controller makes of `Policy`'s answer, at the recording's own steps."""
    if not np.isfinite(chunk).all():
        raise JobError("the model's actions are not finite; train again with a lower learning rate")
    robot = processor.robots[sample.dataset]
    motion = processor.physical_chunk(robot, chunk)
    if robot.native and not (robot.clipped or robot.joints):
        motion, _ = control.limit(motion, control.Limits())
    return windows.resample(motion, CHUNK_STEPS, robot.joints)


def _by_arm(sample: Sample, chunk: Float[np.ndarray, "steps action"]) -> Motion:
    return chunk.astype(float).reshape(len(chunk), len(sample.grippers), -1)
