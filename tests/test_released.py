"""What earlier releases stored opens, evaluates, serves and resumes as it did. `data/released/make.py` made it."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from commands import TESTS, here, rows

from egolap.checkpoints import manifest, store
from egolap.errors import UserError
from egolap.model.weights import from_scratch
from egolap.policy import Policy
from egolap.runs.records import read_rollouts

REQUEST = "push the block", {"base": np.full((16, 16, 3), 90, np.uint8)}, np.array([0.3, 0, 0.2, 1, 0, 0, 0, 1, 0, 1])


@pytest.fixture(params=sorted((TESTS / "data/released").glob("*.tar.xz")), ids=lambda file: file.name)
def expected(request, tmp_path, monkeypatch):
    """Unpacks a release's work into the working folder, which is not where it was made."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


def column(log, key):
    return [row[key] for row in log]


def test_a_checkpoint_serves_and_evaluates_as_it_did(expected):
    np.testing.assert_allclose(Policy("sft").infer(*REQUEST, seed=0), expected["actions"], atol=1e-5)
    found = here("eval", "sft")
    assert {key: found[key] for key in expected["eval"]} == pytest.approx(expected["eval"], rel=1e-3)
    assert here("status", "rl-killed")["checkpoint_step"] == 20 and here("report", "rl-killed")["findings"]


def test_a_checkpoint_whose_expert_was_never_trained_is_not_served(expected, monkeypatch):
    """Format 1 does not record it. Such an expert still has its first weights."""
    weights = store.load(manifest.find("sft").folder / "weights")
    first = from_scratch(manifest.find("sft").metadata.model, {0: 0.0}, seed=0)
    untrained = weights | {name: value for name, value in first.items() if name.startswith("expert.")}
    monkeypatch.setattr(store, "load", lambda *_, **__: untrained)
    with pytest.raises(UserError, match="no action expert that was trained"):
        Policy("sft")


def test_killed_pretraining_resumes_by_the_same_command(expected, tmp_path):
    here(*expected["commands"]["sft"], "--out", "sft-killed")
    found, unbroken = (column(rows(tmp_path / run), "loss") for run in ("sft-killed", "sft"))
    assert len(found) == len(unbroken)
    np.testing.assert_allclose(found[:120], unbroken[:120], rtol=1e-3)  # another processor's rounding grows with time


def test_killed_grpo_resumes_by_the_same_command(expected, tmp_path):
    here(*expected["commands"]["rl"], "--out", "rl-killed")
    log, unbroken = rows(tmp_path / "rl-killed"), expected["rl_rows"]
    assert read_rollouts("rl-killed", columns=["episode", "frame"]).to_pylist()[::8] == expected["rl_windows"]
    np.testing.assert_allclose(column(log, "learning_rate"), column(unbroken, "learning_rate"), rtol=1e-5)
    for key in ("reward", "kl"):
        np.testing.assert_allclose(column(log, key)[:24], column(unbroken, key)[:24], rtol=1e-2, atol=1e-7)


def test_a_run_whose_checkpoints_were_tidied_away_keeps_its_log(expected, tmp_path):
    shutil.rmtree("sft/checkpoints")
    with pytest.raises(UserError, match="now has none"):
        here(*expected["commands"]["sft"], "--out", "sft")
    assert len(rows(tmp_path / "sft")) == 200


def test_weights_that_were_saved_under_a_name_with_brackets_can_be_read(expected, tmp_path):
    """There, Orbax left out its merged index."""
    weights = manifest.find("sft").folder / "weights"
    whole = store.load(weights)
    (weights / "manifest.ocdbt").unlink()
    (weights / "d").rmtree(missing_ok=True)
    np.testing.assert_equal(store.load(weights), whole)
