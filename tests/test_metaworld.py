"""Meta-World through its adapter, on the real simulator."""

import contextlib
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

from egolap import control
from egolap.benchmarks import interpreters
from egolap.benchmarks.metaworld import METAWORLD
from egolap.data import windows
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.envs import experts
from egolap.envs.episodes import run_episodes
from egolap.envs.hosts import Hosts
from egolap.trajectories import EpisodePlan

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(not interpreters.is_installed(METAWORLD), reason="needs `egolap install metaworld`"),
]


def expert_success(folder, tasks, layouts, rows=(10,)):
    """Each episode's success: natively, through the adapter, and replayed from a prepared set in so many rows."""
    script, file = Path(__file__).with_name("metaworld_experts.py"), folder / "experts.pickle"
    subprocess.run([interpreters.python(METAWORLD), script, interpreters.ADAPTERS, file, str(layouts), *tasks], check=True)
    runs = pickle.loads(file.read_bytes())
    found = {way: [run[way] for run in runs] for way in ("native", "adapter")}

    def read(index):
        return experts.as_episode(index, runs[index - 1]["recording"])

    layout = Layout(frame="base", holdout_every=10**6)
    train = write_set("experts", range(1, len(runs) + 1), read, layout, folder / "set").train
    plans = [EpisodePlan(task=f"metaworld:{run['task']}", seed=run["seed"], max_steps=500) for run in runs]

    def replay(episode, count):
        chunk = windows.resample(train.sample_at(episode.slot + 1, episode.steps // 3).actions, count)
        return control.targets(episode.latest["state"], chunk, "base", episode.latest["rate"])[:6]

    with contextlib.closing(Hosts("", 60)) as hosts:
        for count in rows:
            episodes = run_episodes(hosts, plans, lambda running, n=count: [replay(each, n) for each in running], 8)
            found[f"{count} rows"] = [episode.latest["success"] for episode in episodes]
    return {way: np.array(successes) for way, successes in found.items()}
