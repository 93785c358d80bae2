"""An imported model must see and give what it would in openpi, and an exported one what it would here."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import tokenizers
from commands import TESTS, here

from egolap.checkpoints import manifest
from egolap.config.model import Conventions
from egolap.conversion import openpi
from egolap.conversion.paligemma import PALIGEMMA
from egolap.conversion.vocabulary import read_tokenizer
from egolap.errors import UserError
from egolap.language.grounding import LOCATIONS
from egolap.language.tokens import SPECIAL, Tokenizer
from egolap.policy import Policy, Request
from egolap.serving import protocol

IMAGES = {"base": np.full((8, 8, 3), 99, np.uint8)}


def write_tokenizer(file, extra=()):
    """Like PaliGemma's, it has no merges that lead to its `extra` pieces."""
    pieces = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *extra]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(file))
    return file


def write_statistics(folder, state, actions):
    folder.mkdir(parents=True)
    (folder / "norm_stats.json").write_text(json.dumps({"norm_stats": {"state": state, "actions": actions}}))


def moving(live, size):
    return {"q01": [-0.5] * live + [0] * (size - live), "q99": [0.5] * live + [0] * (size - live)}


def imported(folder, like, state, actions):
    shutil.copytree(TESTS / "data/openpi/params", folder / "source/params")
    write_statistics(folder / "source/assets/robot", state, actions)
    write_tokenizer(folder / "source/tokenizer.json")
    here("import", folder / "source", "--like", like, "--out", folder / "model")
    return folder / "model"


def test_each_location_is_one_token_that_the_model_has(tmp_path):
    tokenizer = PALIGEMMA.tokenizer(read_tokenizer(write_tokenizer(tmp_path / "tokenizer.json", LOCATIONS)))
    codec = Tokenizer(tokenizer.to_str(), Conventions())
    ids = codec.encode("cup<loc0000><loc1023>.")
    assert len(ids) == 6 and ids[3:5] == [259, 259 + 1023] and codec.size == 259 + 1024
    assert codec.decode([ids]) == ["cup<loc0000><loc1023>."]
    assert PALIGEMMA.tokenizer(read_tokenizer(write_tokenizer(tmp_path / "tokenizer.json"))).get_vocab_size() == 259


@pytest.mark.parametrize(
    ("like", "columns", "entry", "sizes"),
    [
        ("pi05_droid", 32, moving(7, 8), (8, 8)),
        ("pi05_droid", 32, moving(7, 32), (8, 8)),
        ("pi05_droid", 32, moving(6, 6), (6, 6)),
        ("pi05_libero", 32, moving(3, 32), (8, 7)),
        ("pi05_base", 32, moving(7, 14), (14, 14)),
        ("pi05_base", 32, moving(14, 32), (14, 14)),
        ("pi05_base", 32, moving(13, 32) | {"std": [0.1] * 14 + [0] * 18}, (14, 14)),  # a gripper that seldom closes
        ("LAP-3B", 7, moving(6, 20), (10, 7)),
        ("LAP-3B", 14, moving(13, 20), (20, 14)),
    ],
)
def test_an_idle_dimension_is_not_padding(tmp_path, like, columns, entry, sizes):
    for task in ("push", "pull"):
        write_statistics(tmp_path / task / "robot", entry, entry)
    robots = openpi._robots(tmp_path, openpi.RELEASES[like], columns)
    found = {name: (robot.state_size, robot.action_size) for name, robot in robots.items()}
    assert found == {"pull/robot": sizes, "push/robot": sizes}


def test_an_imported_pi05_is_normalised_as_openpi_does_it_and_comes_back_whole(tmp_path, monkeypatch):
    model = imported(tmp_path, "pi05_base", moving(3, 4), moving(4, 5))
    here("export", model, "--format", "openpi", "--out", tmp_path / "out")
    here("import", tmp_path / "out", "--out", tmp_path / "again")
    assert manifest.find(tmp_path / "again").metadata == manifest.find(model).metadata
    policy, prompts = Policy(model), []
    monkeypatch.setattr(policy, "_encode", lambda batch: prompts.append(batch.prompt[batch.prompt_mask].tolist()))
    monkeypatch.setattr(policy, "_sample_actions", lambda _, noise: 0 * noise + 5)
    request = Request("go", IMAGES, np.array([-0.7, 0.26, 0.9, 0]))
    (answer,) = policy.answer([request])
    text = Tokenizer(policy.metadata.tokenizer, policy.metadata.conventions).decode(prompts)
    assert text == ["<bos>Task: go, State: -1 194 255 0;\nAction: "]
    np.testing.assert_allclose(answer.actions, [[2.5] * 4 + [0]] * 50)
    described = protocol.metadata(policy)["embodiments"]["robot"]
    assert answer.frame is described["frame"] is described["rows_per_second"] is None
    with pytest.raises(UserError, match="cannot be given in the tool frame"):
        policy.answer([dataclasses.replace(request, frame="tool")])
    with pytest.raises(UserError, match="no top speed or turn rate can be kept"):
        Policy(model, top_speed=1)


def test_laps_chunks_are_in_the_base_frame_whatever_its_prompt_says(tmp_path, monkeypatch):
    policy, prompts = Policy(imported(tmp_path, "LAP-3B", moving(9, 10), moving(6, 7))), []
    monkeypatch.setattr(policy, "_encode", lambda batch: prompts.append(batch.prompt[batch.prompt_mask].tolist()))
    monkeypatch.setattr(policy, "_sample_actions", lambda _, noise: 0 * noise + 3)
    (answer,) = policy.answer([Request("go", IMAGES, np.array([0, 0, 0, 0, 1, 0, -1, 0, 0, 0]), frame="tool")])
    assert "end-effector frame" in Tokenizer(policy.metadata.tokenizer, policy.metadata.conventions).decode(prompts)[0]
    assert answer.frame == "base"
    np.testing.assert_allclose(answer.actions, [[1.5] * 6 + [0]] * 16)


def test_an_export_that_does_not_say_whether_it_clipped_is_one_that_did(sft, tmp_path):
    here("export", sft, "--format", "openpi", "--out", tmp_path / "out")
    here("import", tmp_path / "out", "--out", tmp_path / "new")
    assert manifest.find(tmp_path / "new").metadata == manifest.find(sft).metadata
    metadata = json.loads((tmp_path / "out/egolap.json").read_text())
    assert metadata["embodiments"]["two-arm"].pop("clipped") is False
    (tmp_path / "out/egolap.json").write_text(json.dumps(metadata))
    here("import", tmp_path / "out", "--out", tmp_path / "old")
    assert manifest.find(tmp_path / "old").metadata.embodiments["two-arm"].clipped
