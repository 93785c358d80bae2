"""What a checkpoint knows of each robot, and how that is measured from a dataset."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from egolap.config.base import Settings
from egolap.data.dataset import Dataset
from egolap.data.episode import Camera
from egolap.data.profile import Profile
from egolap.data.statistics import Range, Statistics
from egolap.language.prompt import Space

States = Float[np.ndarray, "*shape state"]
Chunks = Float[np.ndarray, "*shape steps action"]

# The narrowest ranges, for one arm. They keep normalisation invertible where the recordings hardly moved.
LEAST_STATE_SPAN = [0.02] * 3 + [0.04] * 6 + [1.0]
LEAST_ACTION_SPAN = [0.004] * 3 + [0.02] * 3 + [1.0]
LEAST_JOINT_SPAN, LEAST_JOINT_STEP_SPAN = 0.04, 0.02  # in joint space, of an angle and of its change
LARGEST_NORMALISED = 4.0  # a range grows until rare large motions lie within this, so that none swamps the loss


class Embodiment(Settings):
    """What a robot's states, images and action chunks mean to a checkpoint, and how they are normalised."""

    frame: Space
    joints: int = 0
    """Of each arm, if the frame is `joint`."""
    cameras: list[Camera]
    statistics: Statistics
    category: str = ""
    """Datasets of one category share their statistics. It is empty for an imported robot."""
    clipped: bool = False
    """Whether the expert learnt actions that were clipped to `statistics`, as in checkpoint format 1."""
    tool_axes: dict[str, str] = {}
    """The spec's `forward` and `down`, by the recorded pose that they apply to."""
    datasets: list[str] = []
    """Digests of the datasets that it was pre-trained on."""
    profile: Profile | None = None
    """Its spec, kinematics and reach, by which it is driven in its recordings' terms."""

    @property
    def state_size(self) -> int:
        """The number of values in a state."""
        return len(self.statistics.state.low)

    @property
    def action_size(self) -> int:
        """The number of values in one row of an action chunk."""
        return len(self.statistics.actions.low)

    @property
    def native(self) -> bool:
        """Whether states and chunks are in egolap's conventions, and not those of an imported model."""
        return bool(self.category)

    def normalises_like(self, other: "Embodiment") -> bool:
        """Whether an expert's outputs mean the same for both."""
        return (self.statistics, self.clipped) == (other.statistics, other.clipped)

    def normalise_state(self, state: States) -> States:
        """Normalises a state and clips it to [-1, 1], which is what the prompt's bins cover."""
        return self.statistics.state.normalise(state).clip(-1, 1)

    def normalise(self, chunk: Chunks) -> Chunks:
        """Converts a chunk from physical units to the normalised ones that the expert learns."""
        normalised = self.statistics.actions.normalise(chunk)
        return normalised.clip(-1, 1) if self.clipped else normalised

    def denormalise(self, chunk: Float[np.ndarray, "*shape steps size"]) -> Chunks:
        """Converts the expert's output to physical units, and drops the columns that only pad it."""
        used = chunk[..., : self.action_size]
        return self.statistics.actions.restore(used.clip(-1, 1) if self.clipped else used)


def measure_statistics(datasets: Sequence[Dataset]) -> Statistics:
    """Measures normalisation statistics that suit all of `datasets`, and under which no motion is lost."""
    return Statistics.envelope([_statistics(dataset) for dataset in datasets])


def describe(dataset: Dataset, statistics: Statistics) -> Embodiment:
    """Describes a dataset's robot, for a model that is trained on it under `statistics`."""
    return Embodiment(
        frame=dataset.info.frame,
        joints=dataset.info.joints,
        cameras=dataset.info.cameras,
        statistics=statistics,
        category=dataset.info.category,
        tool_axes=dataset.tool_axes,
        datasets=[dataset.digest],
    )


def _statistics(dataset: Dataset) -> Statistics:
    """Widens a dataset's percentiles where they are too narrow to normalise by."""
    percentiles, joints = dataset.info.statistics, dataset.info.joints
    least_state, least_action = LEAST_STATE_SPAN, LEAST_ACTION_SPAN
    if joints:
        least_state, least_action = ([span] * joints + [1.0] for span in (LEAST_JOINT_SPAN, LEAST_JOINT_STEP_SPAN))
    arms = len(percentiles.actions.low) // len(least_action)
    state = _with_whole_grippers(percentiles.state, len(least_state)).widened(np.tile(least_state, arms))

    actions = _with_whole_grippers(percentiles.actions, len(least_action))
    furthest = np.abs(dataset.motion_sample.actions - actions.middle).max(axis=(0, 1))
    least_span = np.maximum(np.tile(least_action, arms), 2 * furthest / LARGEST_NORMALISED)
    return Statistics(state=state, actions=actions.widened(least_span))


def _with_whole_grippers(limits: Range, arm_size: int) -> Range:
    """Sets each gripper's range to [0, 1]. Percentiles would miss one that is seldom closed."""
    low, high = np.reshape([limits.low, limits.high], (2, -1, arm_size))
    low[:, -1] = 0
    high[:, -1] = 1
    return Range(low=low.ravel().tolist(), high=high.ravel().tolist())
