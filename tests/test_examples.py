"""An algorithm from outside the package gets all that GRPO gets."""

import re

import pytest
from commands import TESTS, finish, here, launch, outcome, role_pid, rows, wait_for

from egolap.checkpoints import manifest
from egolap.config.jobs import GrpoConfig, RlConfig
from egolap.runs.info import DataOrder, RunInfo

EXAMPLE = TESTS.parent / "examples/best_of_n.py"


def test_the_example_is_short_and_its_page_quotes_it():
    source, page = EXAMPLE.read_text(), (TESTS.parent / "docs/algorithms.md").read_text(encoding="utf-8")
    assert len(source.splitlines()) < 100
    quoted = {line.strip() for block in re.findall(r"```python\n(.*?)```", page, re.S) for line in block.splitlines()}
    assert quoted - {line.strip() for line in source.splitlines()} == {"..."}


def test_a_run_of_another_algorithm_is_read_with_the_settings_that_it_shares():
    def settings(config):
        return RunInfo(command="mine", config=config, data_digest="", data_order=DataOrder(seed=0)).settings

    grpo = GrpoConfig(steps=7, sampling={"mode": "reasoning"})
    assert settings(grpo.model_dump() | {"extra": 1}).model_dump() == grpo.model_dump()
    for other in (RlConfig(steps=7).model_dump(), grpo.model_dump() | {"loss": {"beta": 1}}):
        assert settings(other).model_dump() == RlConfig(steps=7).model_dump()


@pytest.mark.long
def test_best_of_n_survives_sigkill_on_ray_and_the_commands_read_its_run(sft, tmp_path):
    def start(run, actors):
        settings = [f"data={sft / 'data'}", "steps=6", "fleet.staleness=1", f"fleet.actors={actors}"]
        return launch("smoke", sft, run, *settings, "rewards.function=test_fleet:slow", program=[EXAMPLE])

    whole, run = tmp_path / "whole", tmp_path / "run"
    finish(start(whole, 0))
    driver = start(run, 2)
    wait_for(lambda: manifest.saved_steps(run) and role_pid(run, "actor 0") and role_pid(run, "actor 1"), driver)
    driver.kill()
    driver.communicate()
    status = here("status", run)
    assert (status["command"], status["state"]) == ("best-of-n", "stopped") and 2 <= status["checkpoint_step"] < 6
    finish(start(run, 2))

    assert outcome(run) == outcome(whole)
    assert here("status", run)["weights_digest"] != here("status", sft)["weights_digest"]
    assert [row["step"] for row in rows(run) if row["loss"] > 0] == [1, 2, 3, 4, 5, 6]
    assert here("report", run)["findings"][0].startswith("Training cost")
    assert here("eval", run, "--observations", 4)["step"] == 6
