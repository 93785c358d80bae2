"""A run is its own record: it remembers its settings, start and data, and nothing in it is lost."""

import json
import shutil
import signal

import pytest
from commands import finish, here, launch, outcome, rows, snapshot, wait_for
from sets import slide

from egolap.checkpoints import manifest, store
from egolap.config import loading
from egolap.config.jobs import PretrainConfig
from egolap.data import dataset, writing
from egolap.data.loader import Loader
from egolap.data.mixture import Mixture
from egolap.errors import JobError, UserError
from egolap.experiments.comparison import group_runs
from egolap.orchestrator.pretraining import pretrain
from egolap.runs.folder import RunFolder
from egolap.runs.info import DataOrder
from egolap.runs.records import read_rollouts

PRETRAIN = ["pretrain", "smoke", "validation.every=0"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with a set in it."""
    slide(tmp_path / "project/set")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def saved(run):
    return manifest.saved_steps(RunFolder(run).path)


@pytest.mark.slow
def test_a_resume_changes_only_what_is_given_anew(project, monkeypatch):
    file = project / "job.toml"
    file.write_text(
        'extends = "smoke"\n[pretrain]\nsteps = 4\nvalidation.every = 0\ncheckpoint = { every = 1, keep = 1 }\n'
    )
    here("pretrain", file, "--data", "set", "--out", "sft", "checkpoint.keep_every=2", "checkpoint.keep=2", "seed=5")

    presets = shutil.copytree(loading.PRESETS, project / "next-release")
    (presets / "smoke.toml").write_text(
        (presets / "smoke.toml").read_text().replace("batch_size = 8", "batch_size = 4")
    )
    monkeypatch.setattr(loading, "PRESETS", presets)
    file.write_text(file.read_text().replace("steps = 4", "steps = 8"))
    here("pretrain", file, "--out", "sft")
    assert saved("sft") == [2, 4, 6, 7, 8]
    pretrain(loading.load(PretrainConfig, file).model_copy(update={"steps": 9}), "sft")
    config = RunFolder("sft").info().settings
    assert (saved("sft"), config.seed, config.batch_size) == ([2, 4, 6, 8, 9], 5, 8)

    with pytest.raises(UserError, match=r"batch_size is 4, but .* was run with 8"):
        here("pretrain", file, "--out", "sft", "batch_size=4")
    with pytest.raises(UserError, match="was run with"):
        here("pretrain", "cr5", "--out", "sft")


def test_absent_checkpoints_never_mean_start_over(grpo, unbroken, tmp_path):
    run = shutil.copytree(unbroken(), tmp_path / "run")
    shutil.move(run / "checkpoints", tmp_path / "tidied")
    before = snapshot(run)
    with pytest.raises(UserError, match="saved a checkpoint at step 6, and now has none"):
        here(*grpo, "--out", run)
    assert snapshot(run) == before

    shutil.copytree(tmp_path / "tidied/step-000004", run / "checkpoints/step-000004")
    here(*grpo, "--out", run)
    assert outcome(run) == outcome(unbroken())
    (aside,) = run.glob("superseded-000004-*")
    assert rows(aside) == rows(unbroken()) and len(list(aside.glob("*.parquet"))) == 2


def test_a_run_without_its_record_is_not_touched(grpo, unbroken, tmp_path):
    run = shutil.copytree(unbroken(), tmp_path / "run")
    (run / "run.json").unlink()
    before = snapshot(run)
    with pytest.raises(UserError, match=r"put back its run\.json"):
        here(*grpo, "--out", run, "--init", run / "start")
    (run / ".egolap-starting").touch()
    with pytest.raises(UserError, match="lies inside"):
        here(*grpo, "--out", run, "--init", run / "start")
    (run / ".egolap-starting").unlink()
    assert snapshot(run) == before


def test_a_failed_start_leaves_nothing_that_is_reused(tmp_path):
    job = [*PRETRAIN, "--out", tmp_path, "steps=1"]
    with pytest.raises(UserError, match="vocabulary"):
        here(*job, "simulated_episodes=2", "model.trunk.vocabulary=10")
    here(*job)
    assert len(dataset.Dataset(tmp_path / "data").index) == 3


def test_any_folder_name_holds_a_run(project):
    name = "lr=[1e-4] a\\b what? *"
    job = [*PRETRAIN, "--data", "set", "checkpoint.every=1", "checkpoint.keep=1"]
    here(*job, "--out", "plain", "steps=3")
    here(*job, "--out", f"{name}/sft", "steps=2")
    here(*job, "--out", f"{name}/sft", "steps=3")
    assert outcome(project / name / "sft") == outcome(project / "plain")
    assert (project / name / "sft/checkpoints/step-000003/weights/manifest.ocdbt").exists()
    here("export", f"{name}/sft", "--format", "openpi", "--out", f"{name}/out")
    imported = here("import", f"{name}/out", "--out", f"{name}/in")
    assert imported["weights_digest"] == manifest.find(f"{name}/in").weights_digest == outcome(project / "plain")[0]


def test_nothing_is_pruned_for_a_checkpoint_that_cannot_be_read_back(project, monkeypatch):
    job = [*PRETRAIN, "--data", "set", "checkpoint.every=1", "checkpoint.keep=1", "--out", "run[1]"]
    here(*job, "steps=1")
    finish_save = store.Saver._finish

    def losing_the_index(saver, folder, *rest):
        saver._writers["state"].wait_until_finished()
        (folder / "state/manifest.ocdbt").unlink()
        finish_save(saver, folder, *rest)

    monkeypatch.setattr(store.Saver, "_finish", losing_the_index)
    with pytest.raises(JobError, match=r"read.? back"):
        here(*job, "steps=2")
    assert saved("run[1]") == [1]


def test_a_checkpoint_that_its_run_removes_is_not_called_damaged(unbroken, tmp_path):
    run = shutil.copytree(unbroken(), tmp_path / "run")
    checkpoint = manifest.find(run)
    manifest.remove(checkpoint.folder)
    for read in (lambda: checkpoint.verify(False), lambda: store.load(checkpoint.folder / "weights")):
        with pytest.raises(UserError, match="was removed by its run"):
            read()


def test_a_run_knows_its_set_by_content(project, tmp_path, monkeypatch):
    here(*PRETRAIN, "--data", "set", "--out", "runs/sft", "steps=1")
    monkeypatch.chdir(tmp_path)
    moved = project.rename(tmp_path / "moved")
    slide(project / "set", holdout_every=3)
    assert RunFolder(moved / "runs/sft").dataset().location == moved / "set"
    here(*PRETRAIN, "--init", moved / "runs/sft", "--out", moved / "next", "steps=1")
    assert RunFolder(moved / "next").dataset().location == moved / "set"
    shutil.rmtree(moved / "set")
    for command in (["eval", "moved/runs/sft"], [*PRETRAIN, "--out", "moved/runs/sft", "steps=2"]):
        with pytest.raises(UserError, match="is no longer the set that"):
            here(*command)


@pytest.mark.slow
def test_runs_from_other_weights_are_other_arms(project):
    def run(name, *more):
        here(*PRETRAIN, "--data", "set", "--out", name, "steps=1", *more)
        return RunFolder(name)

    run("a", "steps=2", "checkpoint.every=1"), run("b", "steps=2", "seed=1")
    for name, step in (("x", 1), ("y", 2)):
        shutil.copytree(f"a/checkpoints/step-00000{step}", name)
    late, other_seed, early, x, y = (
        run(f"from-{index}", "--init", start)
        for index, start in enumerate(["a", "b", "a/checkpoints/step-000001", *"xy"])
    )
    assert group_runs([late, other_seed, early]) == {"init.steps=2": [late, other_seed], "init.steps=1": [early]}
    assert list(group_runs([x, y]).values()) == [[x], [y]]


def test_seeds_share_no_epoch_and_a_fork_goes_on_in_the_data(sft, grpo, unbroken, tmp_path):
    train = Mixture(sft / "data").train

    def windows(seed, first, end):
        loader = Loader(train, DataOrder.for_seed(seed).seed)
        return [{"episode": loader[i].episode, "frame": loader[i].frame} for i in range(first, end)]

    assert windows(0, len(train), 2 * len(train)) != windows(1, 0, len(train))
    fork = ["--fork", unbroken() / "checkpoints/step-000002", "observations=2", "steps=4"]
    here(*grpo, *fork, "--out", tmp_path)
    assert read_rollouts(tmp_path, columns=["episode", "frame"]).to_pylist()[::8] == windows(0, 0, 12)


def test_an_edited_reward_function_stops_a_resume(grpo, tmp_path, monkeypatch):
    module = tmp_path / "my_cost.py"
    module.write_text(
        "SCALE = 1\nOTHER = 1\ndef cost(group):\n    return [SCALE * len(text) for text in group.texts]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    job = [*grpo, "--out", tmp_path / "run", "fleet.actors=0", "steps=1", "rewards.function=my_cost:cost"]
    here(*job)
    module.write_text(module.read_text().replace("OTHER = 1", "OTHER = 20  # not used"))
    assert here(*job)["state"] == "finished"
    module.write_text(module.read_text().replace("SCALE = 1", "SCALE = 200"))
    with pytest.raises(UserError, match="has been edited"):
        here(*job)


def test_a_best_checkpoint_is_not_served_once_the_run_goes_on_without_selection(grpo, unbroken, tmp_path):
    run = RunFolder(shutil.copytree(unbroken(), tmp_path / "run"))
    manifest.find(run.path / "checkpoints/step-000002").copy(run.path / "best/checkpoints/step-000002", state=False)
    assert manifest.find(run.path, best=True).step == 2
    here(*grpo, "--out", run.path, "steps=7")
    assert manifest.find(run.path, best=True).step == 7
    assert [manifest.find(each).step for each in (tmp_path / "run").glob("best-until-*")] == [2]


def test_a_stored_instruction_that_is_too_long_is_cut_and_named(sft, tmp_path, caplog):
    source, entries = dataset.Dataset(sft / "data"), []
    for entry in source.index.to_pylist():
        table = dataset.read_episode(source.folder, entry["episode"])
        table = table.set_column(0, "instruction", [["é" * 3000] * len(table)])
        entries.append(entry | writing.store(tmp_path, entry["episode"], table))
    writing.write_info(tmp_path, source.index.from_pylist(entries), **source.info.model_dump(exclude={"index_digest"}))
    data = Mixture(tmp_path)
    processor = manifest.find(sft).metadata.processor(data)
    assert 800 < len(processor.prompt(processor.observation(data.train[0]))) <= 1024
    assert "episode 1 of tabletop-robot" in caplog.text


def test_an_empty_folder_or_a_link_to_one_takes_a_result(sft, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    inode = (tmp_path / "empty").stat().st_ino
    here("export", sft, "--out", tmp_path / "link")
    assert json.loads((tmp_path / "link/config.json").read_text())["model_type"] == "paligemma"
    assert (tmp_path / "empty").stat().st_ino == inode and not list(tmp_path.rglob(".*"))


def test_sigterm_leaves_no_scratch_folder(tmp_path):
    job = launch("data", "simulate", "--out", tmp_path / "set", "--episodes", 100)
    wait_for(lambda: list(tmp_path.rglob("*.arrow")), job)
    job.send_signal(signal.SIGTERM)
    finish(job, 128 + signal.SIGTERM)
    assert not list(tmp_path.iterdir())
