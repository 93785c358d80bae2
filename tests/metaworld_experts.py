"""Runs Meta-World's scripted experts natively and through the adapter. It needs Meta-World's interpreter.

Arguments: the adapters' folder, the file to write, the number of layouts, and tasks.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

adapters, out, layouts, *tasks = sys.argv[1:]
sys.path.append(adapters)

import egolap_metaworld  # noqa: E402
from metaworld.env_dict import ALL_V3_ENVIRONMENTS  # noqa: E402
from metaworld.policies import ENV_POLICY_MAP  # noqa: E402
from metaworld.types import Task  # noqa: E402


def natively(env, task, layout):
    """Meta-World's own environment and actions, with its own way to fix a layout."""
    data = {"env_cls": type(env), "rand_vec": layout, "partially_observable": False}
    env.set_task(Task(task, pickle.dumps(data)))
    state, _ = env.reset()
    for _ in range(500):
        state, *_, info = env.step(ENV_POLICY_MAP[f"{task}-v3"]().get_action(state))
        if info["success"]:
            return True
    return False


def through_the_adapter(env, seed):
    observation, _ = env.reset(seed=seed)
    success = truncated = False
    while not (success or truncated):
        motion, gripper = env.expert()
        pose = np.array([*observation["state"][:3] + motion / 100, 1, 0, 0, 0, 1, 0, gripper], np.float32)
        observation, _, success, truncated, _ = env.step(pose)
    return success


results = []
for task in tasks:
    ours, theirs = egolap_metaworld.MetaWorld(task, "do it"), ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
    ours.render = lambda: np.full((8, 8, 3), 128, np.uint8)  # experts do not look
    for seed in range(int(layouts)):
        adapter = through_the_adapter(ours, seed)
        ours.reset(seed=seed)
        native = natively(theirs, task, ours.native._last_rand_vec)
        recording, _ = ours.record(np.random.default_rng(0), 0, 480)
        results.append({"task": task, "seed": seed, "native": native, "adapter": adapter, "recording": recording})
Path(out).write_bytes(pickle.dumps(results, 5))
