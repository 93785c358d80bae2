"""Steps LIBERO as openpi's evaluation does, with robosuite's own cameras. It needs LIBERO's interpreter.

Arguments: the file of a task's name, start and actions, which is replaced by what was observed after them.
"""

import os
import pickle
import sys
import zipfile
from pathlib import Path

os.environ |= {"LIBERO_CONFIG_PATH": sys.prefix, "MUJOCO_GL": "egl"}

from libero.libero import get_libero_path
from libero.libero.envs import OffScreenRenderEnv
from robosuite.utils.transform_utils import quat2axisangle, quat2mat

file = Path(sys.argv[1])
name, start, actions = pickle.loads(file.read_bytes())
env = OffScreenRenderEnv(
    bddl_file_name=f"{get_libero_path('bddl_files')}/{name}.bddl", camera_heights=256, camera_widths=256
)
env.reset()
starts = pickle.loads(
    zipfile.Path(f"{get_libero_path('init_states')}/{name}.pruned_init", "archive/data.pkl").read_bytes()
)
env.set_init_state(starts[start])
for action in [[0, 0, 0, 0, 0, 0, -1]] * 10 + actions:
    sensed, *_ = env.step(action)
sensed |= {"vector": quat2axisangle(sensed["robot0_eef_quat"]), "matrix": quat2mat(sensed["robot0_eef_quat"])}
file.write_bytes(pickle.dumps({key: value.tolist() for key, value in sensed.items()}))
