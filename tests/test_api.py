"""The names that `import egolap` offers, and the page that shows them."""

import pkgutil
import re

import numpy as np
import pytest
from commands import TESTS
from typer.main import get_command

import egolap
from egolap.cli.commands import app

PAGE = (TESTS.parent / "docs/python.md").read_text(encoding="utf-8")


def test_every_public_name_resolves_and_is_documented():
    assert [name for name in egolap.__all__ if not callable(getattr(egolap, name))] == []
    assert [name for name in egolap.__all__ if not re.search(rf"`{name}[`(]", PAGE)] == []
    # Once imported, a module of the same name would hide it.
    assert not {module.name for module in pkgutil.iter_modules(egolap.__path__)} & set(egolap.__all__)
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        _ = egolap.absent


def test_every_command_is_in_the_table():
    names = []
    for name, command in get_command(app).commands.items():
        names += [f"{name} {each}" for each in command.commands] if hasattr(command, "commands") else [name]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", PAGE, re.M))
    assert "data prepare" in names and [name for name in names if f"`{name}`" not in first_cells] == []


def test_a_policy_answers_a_datasets_samples_as_training_sees_them(sft):
    data, policy = egolap.load_dataset(sft / "data"), egolap.Policy(sft)
    assert not {sample.episode for sample in data.train} & {sample.episode for sample in data.heldout}
    seen = [data.train[0].observation, data.heldout[0].observation]
    answers = policy.answer([egolap.Request(each.instruction, each.images, each.state, seed=0) for each in seen])

    vla = egolap.VLA.from_checkpoint(sft)
    processor = vla.metadata.processor(data)
    noise = np.stack([np.random.default_rng(0).standard_normal((30, 14), np.float32)] * 2)
    chunks = vla.jit(lambda vla, batch: vla.sample_actions(vla.encode(batch), noise))(processor.batch(seen))
    for answer, observation, chunk in zip(answers, seen, np.asarray(chunks), strict=True):
        expected = processor.robot(observation).denormalise(chunk)
        expected[:, 6::7] = expected[:, 6::7].clip(0, 1)  # the grippers
        np.testing.assert_allclose(answer.actions, expected, atol=1e-4)


def test_the_pages_examples_run_and_its_head_learns(sft, tmp_path, monkeypatch):
    (tmp_path / "sft").symlink_to(sft)
    (tmp_path / "set").symlink_to(sft / "data")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)), names)
    assert names["answer"].actions.shape == (30, 14) and "gripper" in names["answer"].language_action
    assert names["after"] < 0.7 * names["before"]
    start, tuned = egolap.VLA.from_checkpoint("sft").weights(), names["vla"].weights()
    assert all(np.array_equal(tuned[name], start[name]) for name in start)
