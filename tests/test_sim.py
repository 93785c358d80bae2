"""The suite, its demonstrators, and closed-loop evaluation."""

import functools

import av
import gymnasium
import numpy as np
import pytest
import scipy.stats
from commands import egolap, here, outcome
from gymnasium.utils.env_checker import check_env
from scipy.spatial.transform import Rotation

from egolap import control, files
from egolap.checkpoints import manifest
from egolap.config.model import Conventions, ExpertConfig, ModelConfig
from egolap.data import contract, windows
from egolap.data.episode import Episode
from egolap.data.mixture import Mixture
from egolap.data.processor import Processor
from egolap.errors import UserError
from egolap.evaluation import success
from egolap.language import grammar
from egolap.language.tokens import Tokenizer, fit_tokenizer
from egolap.orchestrator import closed_loop
from egolap.policy import Policy
from egolap.runs import sim_results
from egolap.runs.folder import RunFolder
from egolap.sim import demonstrations, demonstrator
from egolap.sim.tabletop import Tabletop
from egolap.sim.tasks import COLOURS, TASKS

SIZES = [3, pytest.param(100, marks=pytest.mark.long)]


def rate(task, episodes, actor, embodiment="robot"):
    env, wins = Tabletop(task, embodiment), 0
    env.looking = False
    for seed in range(episodes):
        env.action_space.seed(seed)
        observation, over, ended = env.reset(seed=seed)[0], False, False
        while not (over or ended):
            observation, _, ended, over, info = env.step(actor(env, observation))
        wins += info["success"]
        assert (info["progress"] == 1) == info["success"]
    return wins / episodes


@pytest.mark.parametrize("episodes", SIZES)
def test_demonstrators_succeed_and_idling_or_flailing_does_not(episodes):
    actors = {
        "robot": lambda env, _: demonstrator.act(env)[0],
        "still": lambda _, seen: seen["state"],
        "random": lambda env, _: env.action_space.sample(),
    }
    rates = {name: [rate(task, episodes, actor) for task in TASKS] for name, actor in actors.items()}
    rates["hand"] = [rate(task, episodes, actors["robot"], "hand") for task in TASKS]
    print(rates)
    assert min(rates["robot"] + rates["hand"]) >= 0.95 and max(rates["still"] + rates["random"]) < 0.02


@pytest.mark.parametrize("episodes", SIZES)
def test_demonstrations_replayed_through_the_real_path_succeed(tmp_path, episodes):
    """Each chunk is applied from wherever the arm has got to, so errors add up."""
    here("data", "simulate", "--out", tmp_path / "set", "--episodes", 14 * episodes)
    data, wins = Mixture(tmp_path / "set"), {task: [] for task in TASKS}
    (robot,) = (robots := contract.robots_for_datasets(contract.adapt({}, data), data)).values()
    tokenizer = Tokenizer(fit_tokenizer([], Conventions(), 768), Conventions())
    processor = Processor(tokenizer, ModelConfig(expert=ExpertConfig(steps=10)), robots)
    for episode in data.train.splits[0].episodes():
        env = Tabletop(task := list(TASKS)[episode[0].episode % 14])
        seen, env.looking, won = demonstrations.begin(env, episode[0].episode), False, False
        for window in (*episode[::3], episode[-1]):
            chunk = robot.statistics.actions.restore(processor.actions(window))
            for target in control.targets(seen["state"], chunk, robot.frame, 10)[:3]:
                seen, _, ended, _, _ = env.step(target)
                won |= ended
        wins[task].append(won)
    print({task: (sum(each), len(each)) for task, each in wins.items()})
    assert min(map(np.mean, wins.values())) >= 0.95


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
def test_the_gymnasium_api_and_what_the_cameras_see():
    assert [[task.family for task in TASKS.values()].count(x) for x in ("pick", "place", "colour", "stack")] == [
        3,
        8,
        2,
        1,
    ]
    env = gymnasium.make("egolap.sim.tabletop:pick-by-colour-v0", render_mode="rgb_array").unwrapped
    check_env(env)
    on_the_left = []
    for seed in range(6):
        seen = env.reset(seed=seed)[0]
        channel, view = list(COLOURS).index(seen["instruction"].split()[-2]), env.render().astype(int)
        columns = np.nonzero(view[..., channel] > 2 * np.delete(view, channel, -1).max(-1))[1]
        if len(columns):  # the arm may hide the block
            on_the_left.append(columns.mean() < len(view) / 2)
            assert on_the_left[-1] == (env.things[0, 1] > 0)
    assert len(on_the_left) >= 4 and set(on_the_left) == {False, True}
    twin = Tabletop("pick-by-colour")  # in which the demonstrator is after the second block
    twin.reset(seed=5)
    twin._data.qpos[12:26], twin.nearer_arms = np.roll(twin._data.qpos[12:26], 7), twin.nearer_arms[1:]
    twin._update_kinematics()
    for _ in range(40):
        twin.step(action := demonstrator.act(twin)[0])
        *_, info = env.step(action)
    assert env.things[1, 2] > 0.15 and (info["success"], info["progress"]) == (False, 0)


def test_a_hand_under_a_swaying_head_is_idle_when_it_is_still():
    episode, won = demonstrations.demonstrate(env := Tabletop("pick-can", "hand"), 0)
    idle = 7 * (1 - env.nearer_arms[0])
    assert won and list(episode.images) == ["base"] and np.ptp(episode.head.positions_m, axis=0).max() > 0.02
    assert np.abs(windows.chunks(episode, "head")[..., idle : idle + 6]).max() < 1e-3
    assert np.ptp(windows.states(episode).reshape(-1, 2, 10)[:, 1 - env.nearer_arms[0], :3], axis=0).max() > 0.02


@pytest.mark.parametrize("frame", ["base", "tool"])
def test_following_a_chunk_retraces_the_recording(frame):
    rng = np.random.default_rng(0)
    episode = Episode(
        index=1, fps=10, positions_m=rng.normal(0, 0.02, (12, 2, 3)), grippers=rng.random((12, 2)), images={},
        rotations=Rotation.random(24, rng=rng).as_matrix().reshape(12, 2, 3, 3), instructions=[""] * 12,
    )  # fmt: skip
    states, chunk = windows.states(episode), windows.chunks(episode, frame)[0]
    np.testing.assert_allclose(control.targets(states[0], chunk, frame, 10), states[1:11], atol=1e-6)
    fine = Conventions(translation_step_cm=1e-4, rotation_step_deg=1e-4)
    motion = np.array(grammar.parse(grammar.write(windows.net_motion(chunk), [None] * 2, fine), [None] * 2))
    ends = control.targets(states[0], control.as_chunk(motion, states[0], 10), frame, 10)[-2:].reshape(2, 2, 10)
    np.testing.assert_allclose(ends[1, :, :9], states[10].reshape(2, 10)[:, :9], atol=1e-5)
    np.testing.assert_array_equal(ends[..., 9], episode.grippers[[0, 10]] >= 0.5)


def test_the_critics_state_turns_to_the_second_thing_once_the_first_is_placed():
    env = Tabletop("stack-towels")
    state = env.reset(seed=0)[1]["privileged"]
    for index in (0, 1):
        np.testing.assert_allclose(state[:3] / 5, env.things[index, :3] - env.arms[0, :3])
        np.testing.assert_allclose(state[-9:-6] / 5, env.things[1 - index, :3] - env.arms[0, :3])
        while env.stage(0) < 1:
            state = env.step(demonstrator.act(env)[0])[-1]["privileged"]


def test_intervals():
    wins = np.arange(40) < 7
    np.testing.assert_allclose(
        success.wilson(wins), scipy.stats.binomtest(7, 40).proportion_ci(method="wilson"), atol=1e-6
    )
    luck = np.random.default_rng(0).random((2000, 2, 100))  # layouts differ in difficulty, which pairing removes
    bounds = np.array(
        [success.paired(np.where(b < 0.2, b < 0.16, a < 0.5), np.where(b < 0.2, b < 0.06, a < 0.5)) for a, b in luck]
    )
    assert 0.93 < ((bounds[:, 0] < 0.1) & (bounds[:, 1] > 0.1)).mean() < 0.97 and np.diff(bounds).mean() < 0.15


class Luck(Tabletop):
    """A user's environment, in which success hangs on the last bits of the policy's first action."""

    def step(self, action):
        seen, *_ = super().step(action)
        return seen, 0.0, True, False, {"success": int(abs(float(action[0])) * 1e7) % 2 == 0}


class Novelty(Tabletop):
    """One in which every policy succeeds but the first that it meets."""

    def step(self, action):
        seen, *_ = super().step(action)
        return seen, 0.0, True, False, {"success": FIRST.setdefault(self.np_random_seed, action[0]) != action[0]}


FIRST = {}
gymnasium.register("Luck-v0", functools.partial(Luck, "pick-ball"))
gymnasium.register("Novelty-v0", functools.partial(Novelty, "pick-ball"))


def episodes_won(wins, task="a"):
    return [{"task": task, "seed": seed, "success": seed < wins, "progress": seed / 100} for seed in range(100)]


def test_tasks_that_only_repeat_each_others_layouts_narrow_no_interval():
    one, _, both = success.summarise(*([*episodes_won(wins), *episodes_won(wins, "b")] for wins in (60, 30)))
    for key in ("success_interval", "progress_interval", "difference_interval"):
        np.testing.assert_allclose(both[key], one[key], atol=0.005)


def test_the_start_gives_way_only_to_a_gain_beyond_noise():
    start, lucky, better = map(episodes_won, (50, 52, 60))
    assert [success.displaces(each, start, start=True) for each in (start, lucky, better)] == [False, False, True]
    assert [success.displaces(each, lucky, start=False) for each in (start, lucky, better)] == [False, True, True]


@pytest.mark.slow
def test_eval_on_ray_pairs_two_checkpoints_and_records_videos(sft, unbroken, tmp_path):
    for name, run in {"ours": unbroken(), "theirs": sft}.items():
        manifest.find(run).copy(files.path(tmp_path / name), state=False)
    job = [
        "eval",
        tmp_path / "ours",
        "--sim",
        "tasks=pick-ball,test_sim:Luck-v0",
        "episodes=9",
        "batch=4",
        "max_steps=8",
    ]
    printed = egolap(*job, "--against", tmp_path / "theirs", "workers=1").stdout
    (on_ray,), (baseline,) = (sim_results.read_all(tmp_path / name) for name in ("ours", "theirs"))
    assert [each["steps"] for each in on_ray.episodes] == [8] * 9 + [1] * 9 and 0 < on_ray.success < 0.5
    assert f"{on_ray.success - baseline.success:+.1%}" in printed.splitlines()[2]
    with av.open(on_ray.folder / on_ray.episodes[0]["video"]) as video:
        assert len(list(video.decode(video=0))) == 8
    assert here(*job, "workers=0")["success"] == on_ray.success
    assert sim_results.read(on_ray.folder).episodes == on_ray.episodes
    with pytest.raises(UserError, match="no task 'pick-bal'"):
        here(*job, "tasks=pick-bal")


def test_language_control_moves_the_arm_as_the_words_say(sft, tmp_path, monkeypatch):
    answer, step, heights = Policy.answer, Tabletop.step, []

    def always_up(self, *arguments):
        words = "Left arm: move up 5 cm, open gripper. Right arm: open gripper"
        return [each._replace(language_action=words) for each in answer(self, *arguments)]

    def recorded(self, action):
        heights.append(action[2])
        return step(self, action)

    manifest.find(sft).copy(files.path(tmp_path / "model"), state=False)
    start = Tabletop("pick-ball").reset(seed=closed_loop.FIRST_SEEDS["eval"])[0]["state"][2]
    rate = Tabletop.metadata["render_fps"]
    monkeypatch.setattr(Policy, "answer", always_up)
    monkeypatch.setattr(Tabletop, "step", recorded)
    brief = ["tasks=pick-ball", "episodes=1", "batch=4", f"max_steps={rate}", "workers=0"]
    here("eval", tmp_path / "model", "--sim", "control=language", *brief)
    np.testing.assert_allclose(heights, start + 0.05 * np.arange(1, rate + 1) / rate, atol=1e-4)


def test_grpo_keeps_its_best_checkpoint_and_trains_as_before(grpo, unbroken, tmp_path):
    sim = ["sim.every=2", "sim.tasks=Novelty-v0", "sim.episodes=8", "sim.batch=8", "fleet.actors=0"]
    here(*grpo, "--out", tmp_path, *sim, "steps=4")
    here(*grpo, "--out", tmp_path, *sim)
    assert outcome(tmp_path) == outcome(unbroken())
    results = {each.step: each.success for each in sim_results.read_all(RunFolder(tmp_path).path)}
    assert results == {0: 0, 2: 1, 4: 1, 6: 1} and manifest.saved_steps(tmp_path / "best") == [6]
    manifest.step_folder(tmp_path, 6).rename(tmp_path / "aside")  # so that the newest is not the best
    brief = ["tasks=pick-can", "episodes=1", "batch=8", "max_steps=3", "workers=0"]
    assert here("eval", tmp_path, "--sim", *brief)["step"] == 6
    here("report", tmp_path)
    assert "data:video/webm" in (page := (tmp_path / "report.html").read_text()) and "Success in simulation" in page
