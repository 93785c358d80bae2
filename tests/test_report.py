import dataclasses
import json
import shutil

import duckdb
import numpy as np
import pandas as pd
import pytest
from browser import misfits
from commands import egolap, here, outcome, rows
from wandb.proto import wandb_internal_pb2

from egolap.config.jobs import GrpoConfig
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.errors import UserError
from egolap.evaluation.paired import paired_difference
from egolap.report import findings, rollouts
from egolap.runs.folder import RunFolder
from egolap.sim.demonstrations import demonstrate
from egolap.sim.tabletop import Tabletop

MARKUP = '</script><a href="x">a</a><img src=x onerror=alert(1)>'


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """A set with two held-out episodes, whose instruction is HTML. The smoke checkpoint has seen none of it."""

    def read(index):
        episode = demonstrate(Tabletop("block-on-plate"), 1000 + index)[0]
        return dataclasses.replace(episode, instructions=[MARKUP] * len(episode.instructions))

    return write_set(
        MARKUP, range(3), read, Layout(frame="base", holdout_every=2), tmp_path_factory.mktemp("set")
    ).folder


def traces(page, name):
    """The values of each trace in the first chart that has one of this name."""
    charts = page.evaluate("[...document.querySelectorAll('.chart')].map(c => (c.data ?? []).map(t => [t.name, t.y]))")
    return next([values for _, values in chart] for chart in charts if name in [each for each, _ in chart])


def test_summaries_equal_duckdbs_and_pandas_reads_the_files(unbroken):
    run = RunFolder(unbroken())
    table = duckdb.read_parquet(f"{run.rollouts}/*.parquet")
    query = """
        SELECT quantile_cont(reward, [0.05, 0.25, 0.5, 0.75, 0.95]) FILTER (valid), count(*) FILTER (NOT valid),
               avg(least(arm_costs[1], 1001)) FILTER (valid), avg(translation_cost),
               avg(translation_cost + rotation_cost + gripper_cost + reward)
        FROM t GROUP BY step ORDER BY step"""
    spans = rollouts.summarise(run.rollout_files())
    for span, row, expected in zip(spans, run.rows(), table.query("t", query).fetchall(), strict=True):
        quantiles, invalid, left, translation, residue = expected
        assert span.quantiles == pytest.approx(quantiles)
        assert (span.reasons.total(), span.histograms[0, :-1].sum(), row["invalid_rate"]) == (
            invalid,
            32 - invalid,
            invalid / 32,
        )
        assert (span.arms[0], row["translation_cost"], 0) == pytest.approx((left, translation, residue))
    frame = pd.read_parquet(run.rollouts).query("valid")
    by_task = {name: cost for name, (cost, _) in rollouts.mean_costs(spans, "instruction").items()}
    assert by_task == pytest.approx((-frame.reward).clip(upper=1001).groupby(frame.instruction).mean().to_dict())


def test_findings_follow_the_data():
    def facts(**last):
        healthy = {"reward": -9, "invalid_rate": 0, "flattened_groups": 0, "heldout_flow_loss": 1, "seconds": 1}
        return [each.fact for each in findings.of_grpo(GrpoConfig(), [healthy, healthy | {"reward": -6} | last], [])]

    assert facts() == ["Training cost fell from 9 to 6."]
    assert facts(flattened_groups=0.38)[1] == "38% of recent groups are flattened by an invalid completion."
    assert "flow loss rose 50%" in facts(heldout_flow_loss=1.5)[1]
    assert "did not fall" in facts(reward=-10)[0]


def test_the_page_works_offline_and_text_stays_text(grpo, marked_up, visit, tmp_path):
    here(*grpo, "--data", marked_up, "--out", tmp_path, "fleet.actors=0", "steps=2", "validation.every=1")
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "sec')  # as in a run in progress
    here("report", tmp_path)
    page, trouble = visit(tmp_path / "report.html")
    page.select_option("#group", index=1)
    assert page.inner_text("#instruction") == MARKUP
    assert page.locator("a[href=x], a[*|href=x], img[src=x]").count() == 0
    assert page.evaluate("[...document.querySelectorAll('#images img')].map(i => i.naturalWidth)") == [48] * 3
    rewards = [float(text) for text in page.locator("#completions td:nth-child(3)").all_inner_texts()]
    assert len(rewards) == 8 and rewards == sorted(rewards, reverse=True)
    page.fill("input[type=range]", "1")
    first, chosen = traces(page, "first step")
    assert chosen == first and chosen[-1] == pytest.approx(rows(tmp_path)[0]["invalid_rate"], abs=1e-4)
    assert page.locator("#motions .js-plotly-plot").count() == 2
    assert not trouble and not misfits(page)

    # After Back, a browser would put the controls as they were left, over a page that has been drawn afresh.
    page.goto("about:blank")
    page.go_back()
    shown = page.locator("#target").inner_text()
    assert shown == page.evaluate("GROUPS[document.getElementById('group').selectedIndex].target")
    assert page.input_value("input[type=range]") == page.inner_text("output")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "group"
    with page.expect_download() as download:
        page.get_by_label("Save Cost by task").click()
    assert download.value.suggested_filename == "where-the-cost-is-cost-by-task.svg"
    assert "Where the cost is: Cost by task" in download.value.path().read_text()

    page, trouble = visit(tmp_path / "report.html", phone=True)
    assert not trouble and not misfits(page)
    assert page.evaluate("[...document.querySelectorAll('.js-plotly-plot')].every(c => c.layout.dragmode === false)")
    with pytest.raises(UserError, match="not an egolap page"):
        here("report", tmp_path, "--out", tmp_path / "run.json")


@pytest.mark.slow
def test_a_report_parts_rationales_from_actions_and_outlives_its_set(grpo, sft, visit, tmp_path):
    data = shutil.copytree(sft / "data", tmp_path / "set")
    here(*grpo, "--data", data, "--out", tmp_path / "run", "fleet.actors=0", "steps=1", "sampling.mode=reasoning")
    shutil.rmtree(data)
    here("report", tmp_path / "run")
    page, trouble = visit(tmp_path / "run/report.html", phone=True)
    assert "No images" in page.inner_text("#images") and not trouble and not misfits(page)
    rationale, action = page.locator("#completions .text").first.inner_text().split("\n")
    assert "gripper" in rationale and action.startswith("Left arm") and "Action:" not in rationale + action


def test_a_sheets_pictures_are_labelled_and_enlarge(sft, visit, tmp_path):
    here("data", "inspect", sft / "data", "--out", tmp_path / "sheet.html")
    page, trouble = visit(tmp_path / "sheet.html", phone=True)
    assert not trouble and not misfits(page)
    page.locator(".picture").nth(1).click()
    assert page.inner_text("dialog") == "base, 1.0 s later" and page.locator("dialog img").bounding_box()["width"] > 340


def test_pretraining_gets_its_curves(sft, visit, tmp_path):
    here("report", sft, "--out", tmp_path / "page.html")
    page, trouble = visit(tmp_path / "page.html")
    assert traces(page, "training")[0] == [row["text_loss"] for row in rows(sft)]
    assert not trouble and not misfits(page)


@pytest.mark.slow
def test_compare_groups_by_settings_and_agrees_with_eval(grpo, unbroken, marked_up, visit, tmp_path):
    runs = [shutil.copytree(unbroken(staleness), tmp_path / str(staleness)) for staleness in (0, 1)]
    here(*grpo, "--out", tmp_path / "seed", "fleet.actors=0", "seed=1")
    held = ["--data", marked_up, "--observations", 16]
    result = here("compare", *runs, tmp_path / "seed", *held, "--out", tmp_path / "page.html")
    assert [(arm["name"], len(arm["runs"])) for arm in result["arms"]] == [
        ("fleet.staleness=0", 2),
        ("fleet.staleness=1", 1),
    ]
    first, second = (arm["sampled_cost"] for arm in result["arms"])
    assert second["mean"] == pytest.approx(here("eval", runs[1], *held)["sampled_cost"])
    assert second["difference"] == pytest.approx(second["mean"] - first["mean"])
    for phone in (False, True):
        page, trouble = visit(tmp_path / "page.html", phone)
        assert "has one seed" in page.inner_text("main") and not trouble and not misfits(page)
        assert result["conclusions"][0] in page.inner_text("#conclusions")
        assert all(str(run) in page.inner_text("#runs") for run in (*runs, tmp_path / "seed"))
        headings = page.locator("h2").all_inner_texts()
        assert len(set(headings)) == len(headings)


def test_intervals_cover_the_truth_and_find_a_real_gap():
    rng, episodes = np.random.default_rng(0), np.arange(10).repeat(20)

    def trial(gap):
        difficulty = rng.normal(0, 20, 200)  # shared, so pairing removes it
        arm, baseline = (difficulty + rng.normal(0, 1, 10)[episodes] + rng.normal(0, 0.5, (3, 1)) for _ in range(2))
        return paired_difference(arm + gap, baseline, episodes, same_seeds=False).verdict

    assert np.mean([trial(0) == "within noise" for _ in range(200)]) > 0.93
    assert np.mean([trial(-4) == "better" for _ in range(50)]) > 0.95


@pytest.mark.long
def test_the_study_runs_every_arm_and_resumes(marked_up, tmp_path):
    command = ["study", "smoke", "--data", marked_up, "--out", tmp_path, "--seeds", 1, "grpo.fleet.actors=0"]
    result = here(*command)
    settings = [RunFolder(arm["runs"][0]).info() for arm in result["arms"]]
    arms = [(info.start_config["reasoning_context"], info.config["sampling"]["mode"]) for info in settings[:3]]
    assert arms == [(0.5, "action"), (0.5, "reasoning"), (0, "action")]
    assert settings[3].command == "pretrain" and settings[3].start_digest == settings[0].start_digest
    logs = {file: file.read_bytes() for file in tmp_path.rglob("metrics.jsonl")}
    assert here(*command) == result and logs == {file: file.read_bytes() for file in logs}


def wandb_history(file):
    """The rows in a wandb transaction log, which is LevelDB's log format after a seven-byte header."""
    content, position, message = file.read_bytes(), 7, b""
    while (position := position + (room if (room := -position % 32768) < 7 else 0)) < len(content):
        size, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        message, position = message + content[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):
            record, message = wandb_internal_pb2.Record.FromString(message), b""
            if record.HasField("history"):
                yield {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }


def test_wandb_gets_each_step_once_under_one_id(grpo, unbroken, tmp_path):
    run, env = tmp_path / "run", {"WANDB_MODE": "offline", "HOME": str(tmp_path)}
    job = [*grpo, "--out", run, "fleet.actors=0", "wandb.project=test"]
    egolap(*job, "steps=3", env=env)
    shutil.rmtree(run / "checkpoints/step-000003")  # as after a kill, step 3 will be made again
    egolap(*job, env=env)
    files = sorted(run.glob("wandb/offline-*/*.wandb"))
    assert len(files) == 2 and len({file.name for file in files}) == 1
    history = [row for file in files for row in wandb_history(file)]
    assert [(row["_step"], row["reward"]) for row in history] == [
        (row["step"], row["reward"]) for row in rows(unbroken())
    ]
    assert sum(history[0]["advantages.values"]) == history[0]["samples.nrows"] == 32


def test_training_goes_on_if_wandb_fails(grpo, unbroken, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    here(*grpo, "--out", tmp_path, "fleet.actors=0", "wandb.project=no/slashes")
    assert "wandb failed" in caplog.text
    assert outcome(tmp_path) == outcome(unbroken())
