"""Reports and comparisons of the served policy, on runs whose measures are made up so that the answer is known."""

import re

import numpy as np
import pytest
from browser import misfits

from egolap.checkpoints import manifest
from egolap.cli.output import show_comparison
from egolap.config.closed_loop import SimConfig
from egolap.config.jobs import GrpoConfig
from egolap.errors import UserError
from egolap.evaluation import heldout, served
from egolap.experiments import comparison, metrics, study
from egolap.experiments.conclusions import conclusions
from egolap.report.run import report
from egolap.runs import records, sim_results
from egolap.runs.folder import RunFolder
from egolap.runs.info import DataOrder, RunInfo

COUNT = GrpoConfig().validation.observations
EPISODES = np.arange(COUNT) // 16
STILL = 2.0


def measures(error, by_episode=0.0):
    """Every error and cost has the mean `error`. Episodes lie alternately `by_episode` above and below it."""
    values = error + by_episode * (-1.0) ** EPISODES
    changes = np.tile([0, 1, 2, 1], COUNT // 4)
    return {
        "episode": EPISODES,
        **dict.fromkeys((*served.POSE_ERRORS, "sampled_cost"), values),
        **{f"still_{key}": np.full(COUNT, STILL) for key in served.POSE_ERRORS},
        "gripper_changes": changes,
        "caught_changes": np.tile([0, 0, 2, 1], COUNT // 4),
        "false_changes": 0 * changes,
    }


def make_run(folder, start, last, best, command="grpo"):
    """A run of two steps, validated at steps 0 and 2, that serves step `best`."""
    run, config = RunFolder(folder), GrpoConfig(steps=2).model_dump()
    run.write_info(RunInfo(command=command, config=config, data_digest="", data_order=DataOrder(seed=0)))
    for step, values in ((0, start), (2, last)):
        records.write_columns(records.validation_file(run, step, COUNT), values)
    figures = {f"heldout_{key}": value for key, value in heldout.summarise(last).items()}
    run.append({"step": 1, "seconds": 1, "own_metric": 3})
    run.append({"step": 2, "seconds": 1, "own_metric": 4} | figures)
    kept = manifest.step_folder(run.path / manifest.BEST, best)
    kept.mkdir(parents=True)
    (kept / manifest.MANIFEST).touch()
    return run


def add_evaluation(run, step, successes, **settings):
    config = SimConfig(episodes=40, **settings)
    outcomes = [
        {"task": "lift", "seed": seed, "success": seed < successes, "progress": 0.5, "video": None}
        for seed in range(40)
    ]
    outcomes[0]["video"] = f"step {step}".encode()
    folder = sim_results.place(run.path, str(step), "eval", config)
    folder.mkdir(parents=True)
    sim_results.write(folder, step, "eval", config, outcomes)


def read_page(run):
    """The page's text, and its findings as levels and facts."""
    report(run.path)
    text = (run.path / "report.html").read_text()
    return text, re.findall(r'<li class="(good|note|problem)"><b>(.*?)</b>', text)


@pytest.mark.parametrize("command", ["grpo", "best-of-n"])
def test_a_clear_gain_is_green_and_its_curve_begins_at_the_start(tmp_path, command):
    text, found = read_page(make_run(tmp_path, measures(1.5), measures(1.0, 0.1), best=2, command=command))
    assert [level for level, _ in found[:2]] == ["good", "good"]
    assert "1.00 cm off over the executed part, against 2.00 cm" in found[0][1]
    assert "1.50 cm to 1.00 cm" in found[1][1]
    assert "serves step 2" in text and "<b>75%</b>" in text  # three of every four gripper changes
    assert '"name": "policy", "x": [0.0, 2.0], "y": [1.5, 1.0]' in text
    assert '"name": "standing still", "x": [0.0, 2.0], "y": [2.0, 2.0]' in text
    assert ("own_metric" in text) == (command != "grpo")


def test_a_gain_within_noise_is_never_green(tmp_path):
    _, found = read_page(make_run(tmp_path, measures(2.0), measures(1.9, 1.0), best=2))
    assert [level for level, _ in found] == ["problem", "note", "note"]
    assert "no better than standing still" in found[0][1]
    assert found[2][1] == "Validation sampled cost went from 2 to 1.9, which is within noise."


def test_a_kept_start_is_what_the_page_describes(tmp_path):
    text, found = read_page(make_run(tmp_path, measures(1.5), measures(3.0), best=0))
    assert found[0][0] == "problem" and "serves its start" in found[0][1]
    assert "1.50 cm off" in found[1][1] and "This run serves its start" in text


def test_without_validation_files_nothing_is_green(tmp_path):
    run = make_run(tmp_path, measures(1.5), measures(1.0), best=2)
    (run.path / "validation").rmtree()
    assert [level for level, _ in read_page(run)[1]] == ["note"]


def test_before_and_after_needs_the_same_settings(tmp_path):
    run = make_run(tmp_path, measures(1.5), measures(1.0), best=2)
    add_evaluation(run, 2, successes=30)
    add_evaluation(run, 0, successes=0, replan_seconds=0.5)
    text, found = read_page(run)
    assert "Before and after" not in text
    assert found[0] == ("note", "The served policy succeeds in 75% of simulated episodes.")

    add_evaluation(run, 0, successes=10)
    text, found = read_page(run)
    assert found[0][0] == "good" and "the start in 25% (+50%;" in found[0][1]
    pair = text.partition('<div class="pair">')[2].partition("</div>")[0]
    assert re.findall(r'base64,(.*?)"', pair) == ["c3RlcCAw", "c3RlcCAy"]  # "step 0", then "step 2"


@pytest.mark.slow
@pytest.mark.parametrize(("successes", "verdict"), [(30, "better"), (11, "within noise"), (0, "worse")])
def test_each_verdict_and_its_videos_fit_a_phone_and_a_desktop(tmp_path, visit, successes, verdict):
    run = make_run(tmp_path, measures(1.5), measures(1.0), best=2)
    add_evaluation(run, 0, successes=10)
    add_evaluation(run, 2, successes)
    report(run.path)
    page, _ = visit(tmp_path / "report.html", phone=True)
    assert page.locator("#served tr", has_text="Success").inner_text().endswith(verdict)
    assert page.locator("video").count() == 2 and not misfits(page)
    for width in (910, 1400):
        page.set_viewport_size({"width": width, "height": 900})
        page.reload()
        assert not misfits(page)


def test_a_comparison_concludes_by_the_robots_own_measure():
    first = {"name": "a", "success": {"mean": 0.5}, "error_cm": {"mean": 2}, "flow_loss": {"mean": 9}}
    proxy = {"flow_loss": {"mean": 1, "verdict": "better"}}
    others = [
        {"name": "b", "success": {"mean": 0.25, "verdict": "worse"}, "error_cm": {"mean": 1, "verdict": "better"}},
        {"name": "c", "error_cm": {"mean": 1.9, "verdict": "within noise"}} | proxy,
    ]
    assert [finding[:2] for finding in conclusions([first, *others])] == [
        ("problem", "“b” is worse than “a”: its success is 25%, against 50%."),
        ("note", "“c” cannot be told apart from “a”: its error is 1.90 cm, against 2.00 cm."),
    ]


def test_a_comparison_leads_with_the_errors_beside_standing_still(capsys):
    worse = measures(1.5) | {"caught_changes": np.tile([0, 0, 1, 0], COUNT // 4)}
    baseline, arm = ([metrics._held_out_values(each)] for each in (worse, measures(1.0)))
    cells = {key: comparison._cell(key, arm, baseline, True) for key in ("sampled_cost", "gripper_caught", "error_cm")}
    show_comparison(
        {"arms": [{"name": "a", "steps": [2]} | cells], "caveats": [], "conclusions": [], "page": "p"}, as_json=False
    )
    assert [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()[1:4]] == [
        "error_cm 1 (-0.5; -0.5 to -0.5: better), standing still 2",
        "gripper_caught 0.75 (+0.5; +0.5 to +0.5: better), standing still 0",
        "sampled_cost 1 (-0.5; -0.5 to -0.5: better)",
    ]


def test_the_studys_paper_arms_drop_what_the_preset_adds():
    added = {"sampling": {"grammar": True}, "supervised": {"flow_weight": 1}, "optimizer": {"learning_rate": 1e-3}}
    preset = GrpoConfig.model_validate(added)
    arms = study._rl_arms(preset, ["optimizer.learning_rate=1e-6"])
    assert arms[study.ACTION_ONLY].config == GrpoConfig(keep_best=False)  # the defaults are the paper's
    assert arms[study.REASONING].config.sampling.mode == "reasoning"
    assert arms[study.DEFAULT].config == preset
    assert study.DEFAULT not in study._rl_arms(GrpoConfig(), [])
    with pytest.raises(UserError, match="paper: unknown key 'step'"):
        study._rl_arms(preset, ["step=3"])
