"""Small environments as a user would write them. They import only Gymnasium and NumPy."""

import os
import signal
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np

ARM = [0.3, 0.25, 0.17, 1, 0, 0, 0, 1, 0, 1]
BEST_M = np.array([0.012, -0.015])  # the best motion of the first arm, in x and y


class Reach(gymnasium.Env):
    """One decision. The reward falls with the distance of the first arm's motion from `BEST_M`."""

    metadata: ClassVar = {"render_fps": 10, "render_modes": ["rgb_array"]}
    state = np.array([*ARM, 0.3, -0.25, *ARM[2:]], np.float32)

    def __init__(self, render_mode, scale=1.0, privileged=True):
        self.render_mode, self.scale, self.privileged = render_mode, scale, privileged
        self.image = np.full((8, 8, 3), 99, np.uint8)

    def reset(self, seed=None, options=None):
        self.seed, self.steps = seed, 0
        return self.observe(), self.info(False)

    def step(self, action):
        self.steps += 1
        miss = np.linalg.norm(action[:2] - self.state[:2] - BEST_M)
        is_over = self.steps == 3
        reward = self.scale * max(0, 1 - miss / 0.1) * is_over
        return self.observe(), reward, is_over, False, self.info(miss < 0.005) | {"progress": 1 - miss}

    def observe(self):
        return {"instruction": "pick up the red block", "images": {"base": self.image}, "state": self.state}

    def info(self, success):
        return {"success": success} | ({"privileged": [self.steps / 3]} if self.privileged else {})

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Faulty(Reach):
    """Its episode with the seed 5 fails as the file `$FAULTS` says, once for each line."""

    def step(self, action):
        file = Path(os.environ["FAULTS"])
        if (self.seed == 5 or "everywhere" in file.name) and (faults := file.read_text().split()):
            file.write_text("\n".join(faults[1:]))
            print("a chatty simulator")
            if faults[0] == "raise":
                raise RuntimeError("the physics blew up")
            if faults[0] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(1000)
        return super().step(action)


class Endless(Reach):
    """It never ends an episode, and reuses its image's memory."""

    def step(self, action):
        self.steps += 1
        self.image[:] = 50 + self.steps
        return self.observe(), 0.5, False, False, self.info(False)


class Joints(Reach):
    """An imported model's robot: four numbers of state, and an action of five."""

    action_space = gymnasium.spaces.Box(-9, 9, (5,))
    state = np.zeros(4, np.float32)

    def step(self, action):
        self.steps += 1
        assert action.shape == (5,)
        return self.observe(), float(action[0]), self.steps == 6, False, self.info(False) | {"progress": action[0]}


gymnasium.register("Reach-v0", Reach)
gymnasium.register("Blind-v0", Reach, kwargs={"privileged": False, "scale": 100})
gymnasium.register("Faulty-v0", Faulty)
gymnasium.register("Endless-v0", Endless)
gymnasium.register("Joints-v0", Joints)
