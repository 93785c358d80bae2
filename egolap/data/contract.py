"""The contract between a checkpoint's robots, a dataset and a live request.

Pre-training adapts a checkpoint to its data (`adapt`). Nothing else can, so whatever does not fit is refused
(`robots_for_datasets`, `robot_for_request`).
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from egolap.config.model import ARM_STATE
from egolap.data import embodiments
from egolap.data.dataset import Dataset, SetInfo
from egolap.data.embodiments import Embodiment
from egolap.data.mixture import Mixture
from egolap.data.statistics import Range, Statistics
from egolap.errors import UserError

Robots = Mapping[str, Embodiment]

# A sample is out of range if it passes a range by half the span, and by at least this much. For one arm.
STATE_MARGIN = np.array([0.05] * 3 + [0.35] * 6 + [np.inf])
ACTION_MARGIN = np.array([0.02] * 3 + [np.radians(10)] * 3 + [np.inf])
JOINT_MARGIN = 0.35  # radians, in joint space, for both
MOST_OUT_OF_RANGE = 0.5  # the fraction of a dataset's samples
# Fine-tuning keeps statistics that hold the dataset's percentiles within this fraction of their span,
# and its largest motion within so many spans.
KEPT_SLACK = 0.1
KEPT_SPANS = 4.0
# A live state is refused this far outside its range in training.
REACH_MARGIN_M = 1.0
JOINT_REACH_MARGIN = np.pi
IMPORTED_SPANS = 10.0
TOLERANCE = 0.1  # of a rotation's columns, and of a gripper's ends


def adapt(robots: Robots, data: Mixture) -> dict[str, Embodiment]:
    """Returns the robots that a checkpoint knows once it has been pre-trained on `data`."""
    by_category: dict[str, list[Dataset]] = {}
    for dataset in data.sets.values():
        by_category.setdefault(dataset.info.category, []).append(dataset)
    statistics = {category: _adapted_statistics(robots, datasets) for category, datasets in by_category.items()}

    adapted = dict(robots)
    for name, dataset in data.sets.items():
        key = _key(data, name)
        adapted.pop(key, None)  # the latest robot comes last
        robot = embodiments.describe(dataset, statistics[dataset.info.category])
        adapted[key] = _with_profile(robot, dataset, robots.get(key))
    return adapted


def with_profiles(robots: Robots, data: Mixture, trained_on: bool) -> dict[str, Embodiment]:
    """Returns a checkpoint's robots, each with the profile of the dataset on which it goes on training."""
    updated = dict(robots)
    for name, dataset in data.sets.items():
        robot = _robot_for_dataset(robots, dataset, trained_on)
        if robot.native and dataset.profile:
            own_keys = [key for key, each in robots.items() if each is robot and _is_robot_of(each, dataset)]
            for key in own_keys or [_key(data, name)]:
                updated[key] = _with_profile(robot, dataset, updated.get(key))
    return updated


def as_trained(robots: Robots, data: Mixture) -> dict[str, Embodiment]:
    """Returns a checkpoint's robots, corrected by the data that its run trains on.

    A fork in checkpoint format 1 may wrongly name its parent's frame.
    """
    used = robots_for_datasets(robots, data, trained_on=True)
    return with_profiles(dict(robots) | {_key(data, name): robot for name, robot in used.items()}, data, True)


def robots_for_datasets(robots: Robots, data: Mixture, trained_on: bool = False) -> dict[str, Embodiment]:
    """Returns the checkpoint's robot for each of the mixture's datasets, by the dataset's name.

    `trained_on` says that the checkpoint comes from a run on this very data, which then fits by definition.
    """
    return {name: _robot_for_dataset(robots, dataset, trained_on) for name, dataset in data.sets.items()}


def check_unseen(trained_episodes: Collection[str], data: Mixture) -> None:
    """Refuses data whose held-out episodes the checkpoint was trained on, as when a recording is split again."""
    for dataset in data.sets.values():
        for episode, fingerprint in dataset.heldout.fingerprints().items():
            if fingerprint in trained_episodes:
                raise UserError(
                    f"{dataset.folder} holds out episode {episode}, but the checkpoint was trained on it; "
                    "prepare the set with the holdout_every that training had"
                )


def named(robots: Robots, name: str | None) -> Robots:
    """Returns only the robot called `name`, or all of them if no name is given."""
    if name and name not in robots:
        raise UserError(f"no embodiment {name!r:.80} is known; choose from {', '.join(robots)}")
    return {name: robots[name]} if name else robots


def robot_for_request(
    robots: Robots, state: Float[np.ndarray, " state"], cameras: Collection[str], name: str | None = None
) -> Embodiment:
    """Identifies the robot that a live request comes from, and checks its state.

    `name` chooses, where several robots have the request's state size and cameras.
    """
    robots = named(robots, name)
    sized = {key: robot for key, robot in robots.items() if state.shape == (robot.state_size,)}
    if not sized or not np.isfinite(state).all():
        sizes = ", ".join(f"{robot.state_size} for {key}" for key, robot in robots.items())
        raise UserError(f"state must be a row of finite numbers, ten for each arm that has a pose: {sizes}")

    fitting = {key: robot for key, robot in sized.items() if set(cameras) <= set(robot.cameras)}
    if not cameras or not fitting:
        known = dict.fromkeys(camera for robot in sized.values() for camera in robot.cameras)
        raise UserError(f"images needs at least one of, and nothing but, the robot's: {', '.join(known)}")

    robot, *others = fitting.values()
    if any((other.frame, other.statistics) != (robot.frame, robot.statistics) for other in others):
        raise UserError(f"the request fits several robots; name its embodiment: {', '.join(fitting)}")
    problems = [_state_problem(each, state) for each in fitting.values()]
    if all(problems):
        raise UserError(f"state: {problems[0]}")
    return robot


def _with_profile(robot: Embodiment, dataset: Dataset, earlier: Embodiment | None) -> Embodiment:
    """Gives `robot` the dataset's profile, if it has one, and keeps the reach that the same arms had `earlier`."""
    if not dataset.profile:
        return robot
    return robot.model_copy(update={"profile": dataset.profile.joined_with(earlier.profile if earlier else None)})


def _is_robot_of(robot: Embodiment, dataset: Dataset) -> bool:
    """Returns whether `robot` was trained on the dataset, or on another recording of the same arms."""
    return dataset.digest in robot.datasets or bool(dataset.profile and dataset.profile.has_arms_of(robot.profile))


def _key(data: Mixture, name: str) -> str:
    """Names a robot: by its category if it is a single dataset's, and by its dataset in a mixture."""
    return name if len(data.sets) > 1 else data.sets[name].info.category


def _of_category(robots: Robots, category: str) -> list[Embodiment]:
    """Returns a category's robots, the latest first. An imported robot's category is its name."""
    return [robot for name, robot in reversed(list(robots.items())) if (robot.category or name) == category]


def _robot_for_dataset(robots: Robots, dataset: Dataset, trained_on: bool) -> Embodiment:
    candidates = _of_category(robots, dataset.info.category)
    for robot in candidates:
        if dataset.digest in robot.datasets:
            return robot
    candidates.sort(key=lambda robot: not _is_robot_of(robot, dataset))
    mismatches = [_mismatch(robot, dataset) for robot in candidates]
    if None in mismatches:
        return candidates[mismatches.index(None)]
    if candidates and trained_on:
        return candidates[0].model_copy(update={"frame": dataset.info.frame, "cameras": dataset.info.cameras})

    known = dict.fromkeys(robot.category or name for name, robot in robots.items())
    reason = (
        mismatches[0] if mismatches else f"it is {dataset.info.category}, and the checkpoint knows {', '.join(known)}"
    )
    raise UserError(
        f"the checkpoint does not fit {dataset.folder}: {reason}; run `egolap pretrain --init` on this set first"
    )


def _mismatch(robot: Embodiment, dataset: Dataset) -> str | None:
    """Says why a model that knows `robot` cannot be used on `dataset` as it is, or returns None if it can."""
    info = dataset.info
    if _shape(info) != (robot.state_size, robot.action_size, robot.joints):
        return "it has other arms"
    if info.frame != robot.frame:
        return f"its actions are in the {info.frame} frame, and the checkpoint's in the {robot.frame} frame"
    if not set(info.cameras) <= set(robot.cameras):
        return f"it has the cameras {', '.join(info.cameras)}, and the checkpoint {', '.join(robot.cameras)}"
    for pose, axes in dataset.tool_axes.items():
        if robot.tool_axes.get(pose, axes) != axes:
            return f"its tool axes are {axes}, and the checkpoint's {robot.tool_axes[pose]}"

    sample = dataset.motion_sample
    state_margin, action_margin = STATE_MARGIN, ACTION_MARGIN
    if info.joints:
        state_margin = action_margin = np.array([JOINT_MARGIN] * info.joints + [np.inf])
    states = _far_outside(robot.statistics.state, sample.states, state_margin).any(axis=1)
    if states.mean() > MOST_OUT_OF_RANGE:
        return f"{states.mean():.0%} of its poses are far outside the checkpoint's range (another robot or tool axes?)"
    motions = _far_outside(robot.statistics.actions, sample.actions, action_margin).any(axis=(1, 2))
    if motions.mean() > MOST_OUT_OF_RANGE:
        return f"{motions.mean():.0%} of its motions are far outside the checkpoint's range (another robot or fps?)"
    return None


def _shape(info: SetInfo) -> tuple[int, int, int]:
    """Returns the size of a dataset's states, that of its actions, and its count of joints."""
    return len(info.statistics.state.low), len(info.statistics.actions.low), info.joints


def _far_outside(limits: Range, values: np.ndarray, arm_margin: np.ndarray) -> np.ndarray:
    """Marks the values that pass `limits` by both half the span and `arm_margin`."""
    least = np.tile(arm_margin, len(limits.low) // len(arm_margin))
    return limits.excludes(values, np.maximum(limits.span / 2, least))


def _adapted_statistics(robots: Robots, datasets: Sequence[Dataset]) -> Statistics:
    """Returns a category's statistics: kept if they suit, widened for the same robot, and new for another."""
    first = datasets[0].info
    for dataset in datasets:
        if _shape(dataset.info) != _shape(first):
            raise UserError(f"{dataset.folder} has other arms than the rest of '{first.category}'; change its category")
    measured = embodiments.measure_statistics(datasets)
    for robot in _of_category(robots, first.category):
        if any(_mismatch(robot, dataset) is None for dataset in datasets):
            suits = all(_suits(robot.statistics, dataset) for dataset in datasets)
            return robot.statistics if suits else Statistics.envelope([robot.statistics, measured])
    return measured


def _suits(statistics: Statistics, dataset: Dataset) -> bool:
    """Returns whether `statistics` cover the dataset's percentiles and its largest motions closely enough."""
    own = dataset.info.statistics
    for kept, needed in ((statistics.state, own.state), (statistics.actions, own.actions)):
        percentiles = np.array([needed.low, needed.high])
        if kept.excludes(percentiles, KEPT_SLACK * kept.span + 1e-6).any():
            return False
    margin = KEPT_SPANS * statistics.actions.span + 1e-6
    return not statistics.actions.excludes(dataset.motion_sample.actions, margin).any()


def _state_problem(robot: Embodiment, state: Float[np.ndarray, " state"]) -> str | None:
    """Says why `state` cannot be this robot's, or returns None if it can."""
    limits = robot.statistics.state
    if not robot.native:  # its layout is unknown, so only the scale can be checked
        far = limits.excludes(state, IMPORTED_SPANS * max(limits.span.max(), 0.1))
        return f"value {far.argmax()} is far outside the model's range; is its unit right?" if far.any() else None

    arms = state.reshape(-1, robot.joints + 1 if robot.joints else ARM_STATE)
    if np.abs(arms[:, -1] - 0.5).max() > 0.5 + TOLERANCE:
        return "a gripper must lie from 0 (closed) to 1 (open)"
    if robot.joints:
        far = limits.excludes(state, JOINT_REACH_MARGIN)
        return "a joint is over half a turn from any angle in training; is its unit right?" if far.any() else None
    if limits.excludes(state, REACH_MARGIN_M).reshape(arms.shape)[:, :3].any():
        return f"a position is over {REACH_MARGIN_M:g} m from any in training; give metres, in the base frame"
    columns = arms[:, 3:9].reshape(-1, 2, 3)
    if np.abs(columns @ columns.mT - np.eye(2)).max() > TOLERANCE:
        return "the six numbers after a position must be the first two columns of a rotation matrix"
    return None
