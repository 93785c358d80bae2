"""Follows a path of tool poses with an arm's joints, by mink's differential inverse kinematics."""

import mink
import mujoco
import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.config.model import CHUNK_STEPS
from egolap.data.episode import Poses
from egolap.data.kinematics import Chain

JointValues = Float[np.ndarray, " joints"]
# An arm with five joints cannot take every pose. A radian of error then costs as much as 5 cm, so the position wins.
ORIENTATION_COST = 0.05
ITERATIONS = 12  # for each pose
CONVERGED = 5e-3  # radians, in one step; the error that is left is about its square
MOST_SOLVED = CHUNK_STEPS  # a chunk says no more than this, however fast its robot's controller is
DAMPING = 1e-7
FAR = 1e3  # stands for no limit


class InverseKinematics:
    """Solves for one chain, from any number of threads."""

    def __init__(self, chain: Chain) -> None:
        self._model = _as_mujoco(chain)

    def follow(
        self, start: JointValues, goals: Poses, low: JointValues, high: JointValues
    ) -> Float[np.ndarray, "T joints"]:
        """Returns the joint values from `low` to `high` that come nearest to each goal.

        Each is sought from the one before, so the arm keeps its posture, and never flips to another solution.
        Of very many goals some are solved, and the joints between those are interpolated.
        """
        configuration = mink.Configuration(self._model, start)
        limit = mink.ConfigurationLimit(self._model, gain=1)
        limit.lower, limit.upper = low.clip(-FAR), high.clip(None, FAR)
        # Damping that grows with the error keeps an arm from thrashing when it is stretched towards a far goal.
        task = mink.FrameTask("tool", "site", position_cost=1, orientation_cost=ORIENTATION_COST, lm_damping=1)
        quaternions = Rotation.from_matrix(goals.rotations, assume_valid=True).as_quat(scalar_first=True)
        rows = [start, start]
        steps = np.arange(1, len(quaternions) + 1)
        solved = np.linspace(0, steps[-1], min(len(steps), MOST_SOLVED) + 1).round().astype(int)  # from the start
        for pose in np.hstack([quaternions, goals.positions_m])[solved[1:] - 1]:
            task.set_target(mink.SE3(pose))
            # Going on at the same speed is so good a guess that one step usually corrects it.
            configuration.update((2 * rows[-1] - rows[-2]).clip(low, high))
            for _ in range(ITERATIONS):
                step = mink.solve_ik(configuration, [task], dt=1, solver="daqp", damping=DAMPING, limits=[limit])
                configuration.update((configuration.q + step).clip(low, high))
                if np.abs(step).max() < CONVERGED:
                    break
            rows.append(configuration.q)
        return np.stack([np.interp(steps, solved, joint) for joint in np.transpose(rows[1:])], axis=1)


def _as_mujoco(chain: Chain) -> mujoco.MjModel:
    """Builds a model with a body for each of the chain's joints, and a site called `tool` at its end."""
    spec = mujoco.MjSpec()
    spec.memory = 1 << 16  # nothing collides, and each call allocates this anew
    spec.compiler.degree = False
    spec.compiler.boundmass = spec.compiler.boundinertia = 1e-3
    kinds = {"revolute": mujoco.mjtJoint.mjJNT_HINGE, "prismatic": mujoco.mjtJoint.mjJNT_SLIDE}
    body = spec.worldbody
    for joint in chain.joints:
        body = body.add_body(pos=joint.offset, quat=Rotation.from_matrix(joint.rotation).as_quat(scalar_first=True))
        if joint.kind != "fixed":
            body.add_joint(type=kinds[joint.kind], axis=joint.axis, ref=joint.zero, range=[-FAR, FAR])
    body.add_site(name="tool")
    return spec.compile()
