"""Finds which of a checkpoint's robots a recorded observation comes from."""

from collections.abc import Mapping

from egolap import control
from egolap.data import contract
from egolap.driving.driver import Driver, RecordedObservation
from egolap.driving.limits import UserLimits
from egolap.errors import UserError

NO_PROFILE = (
    "the checkpoint does not know how {} was recorded, as when it is imported, simulated or from an earlier release; "
    "run `egolap data prepare` on the robot's recordings, and train on that set"
)


class Drivers:
    """A driver for each robot that has a profile, in `by_name`."""

    def __init__(self, robots: contract.Robots, limits: UserLimits, top_speed: float | None) -> None:
        self._robots, speed = robots, top_speed or control.Limits().speed_m_s
        self.by_name = {name: Driver(robot, limits, speed) for name, robot in robots.items() if robot.profile}
        if limits != UserLimits() and not self.by_name:
            raise UserError(f"no workspace or joint speed can be kept: {NO_PROFILE.format(', '.join(robots))}")

    def choose(self, observation: RecordedObservation, name: str | None) -> tuple[str, Driver]:
        """Returns the robot called `name`, or else the only one whose columns and cameras the observation has."""
        if not isinstance(observation, Mapping):
            raise UserError("an observation must map the recording's column and camera names to their values")
        robots = contract.named(self._robots, name)
        known = {key: self.by_name[key] for key in robots if key in self.by_name}
        if not known:
            raise UserError(NO_PROFILE.format(", ".join(robots)))
        lacking = {key: driver.lacks(observation) for key, driver in known.items()}
        nearest = min(lacking, key=lambda key: len(lacking[key]))
        if lacking[nearest]:
            raise UserError(f"the observation lacks {', '.join(lacking[nearest])}, which {nearest} recorded")
        fitting = [key for key in known if not lacking[key]]
        if len(fitting) > 1:
            raise UserError(f"the observation fits several robots; name its embodiment: {', '.join(fitting)}")
        return nearest, known[nearest]
