import json

import numpy as np
import pytest
from commands import TESTS, egolap
from hypothesis import given
from hypothesis import strategies as st

from egolap.config.grpo import RewardConfig
from egolap.config.model import BOS, EOS, Conventions
from egolap.errors import JobError, UserError
from egolap.language import tokens
from egolap.rewards import equations
from egolap.rewards.lines import score_lines
from egolap.rewards.service import RewardService
from egolap.rollouts import Completions, Target

LINE = json.dumps({"target": "open gripper", "completions": ["open gripper", "move up 4 cm, close gripper", "no"]})
ARM = st.tuples(*[st.integers(-50, 50)] * 3, *[st.integers(-360, 360)] * 3, st.integers(0, 1))


def test_score_command_reproduces_the_vectors(tmp_path):
    expected = [json.loads(line) for line in (TESTS / "data/rewards.jsonl").read_text().splitlines()]
    asked = [{key: row[key] for key in ("target", "completions", "gripper") if key in row} for row in expected]
    # As Windows saves it: a byte-order mark, CRLF and blank lines.
    (tmp_path / "in.jsonl").write_text("\r\n\r\n".join(map(json.dumps, asked)), encoding="utf-8-sig")
    found = [json.loads(line) for line in egolap("score", tmp_path / "in.jsonl").stdout.splitlines()]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["valid"] == theirs["valid"]
        np.testing.assert_allclose(ours["rewards"], theirs["rewards"], atol=1e-6, rtol=0)
        np.testing.assert_allclose(ours["advantages"], theirs["advantages"], atol=1e-6, rtol=0)


def matrix(roll, pitch, yaw):
    (cr, cp, cy), (sr, sp, sy) = np.cos(np.radians([roll, pitch, yaw])), np.sin(np.radians([roll, pitch, yaw]))
    about_x = np.array([[1, 0, 0], [0, cr, -sr], [0, sr, cr]])
    return np.array([[cy, -sy, 0], [sy, cy, 0], [0, 0, 1]]) @ np.array([[cp, 0, sp], [0, 1, 0], [-sp, 0, cp]]) @ about_x


@given(ARM, ARM)
def test_cost_terms_against_the_trace_formula(ours, target):
    angle = np.arccos(np.clip((np.trace(matrix(*target[3:6]).T @ matrix(*ours[3:6])) - 1) / 2, -1, 1))
    expected = [np.sum(np.subtract(ours, target)[:3] ** 2) / 4, (angle / (np.pi / 18)) ** 2, ours[6] != target[6]]
    found = equations.cost_terms(np.array([ours], float), np.array([target], float), RewardConfig())
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


def test_equal_motions_cost_exactly_zero():
    motions = np.random.default_rng(0).uniform(-360, 360, (1000, 7))
    assert not equations.cost_terms(motions, motions.copy(), RewardConfig()).any()


@given(st.floats(-2000, 0))
def test_equal_rewards_give_exact_zeros(reward):
    assert not equations.advantages(np.full(64, reward)).any()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2: Invalid JSON"),
        ('{"target": "open gripper"}', "line 2: completions"),
        ('{"target": "banana", "completions": ["a"]}', "line 2: the target 'banana'"),
        ('{"target": "open gripper", "completions": ["a"], "gripper": [0, 1]}', "line 2: gripper"),
    ],
)
def test_bad_lines_are_named(line, message):
    with pytest.raises(UserError, match=message):
        list(score_lines([LINE, line], "in", RewardConfig()))


def length(group):
    return [len(text) for text in group.texts]


def raises(group):
    return 1 / 0


def not_a_number(group):
    return [np.nan] * len(group.texts)


def short(group):
    return [0.0]


@pytest.mark.parametrize(
    ("settings", "rewards"),
    [
        ({}, [0, -5, -1001]),
        ({"translation_cm": 1, "gripper": 10}, [0, -26, -1001]),
        ({"function": "test_rewards:length"}, [-12, -32, -1001]),
        ({"function": "test_rewards:length", "replace": True}, [-12, -27, -2]),
    ],
)
def test_scales_and_own_functions(settings, rewards):
    assert next(score_lines([LINE], "in", RewardConfig(**settings)))["rewards"] == rewards


@pytest.mark.parametrize("name", ["raises", "not_a_number", "short"])
def test_a_failing_function_is_never_a_default_reward(name):
    with pytest.raises(JobError, match=f"test_rewards:{name}"):
        list(score_lines([LINE], "in", RewardConfig(function=f"test_rewards:{name}")))


def test_service_scores_only_finished_text_after_the_marker():
    tokenizer = tokens.fit_tokenizer(["so"], Conventions(), 700)
    encode = tokens.Tokenizer(tokenizer, Conventions()).encode
    rows = [
        [*encode(" move up 9 cm, so Action: move up 2 cm, open gripper"), EOS],
        [*encode(" open gripper"), EOS],
        encode(" so Action: open gripper"),
        [*encode(" so Action: open gripper"), BOS, EOS],
    ]
    samples = Completions(
        tokens=np.array([row + [77] * (20 - len(row)) for row in rows]),  # what follows the end must not matter
        lengths=np.array([len(row) for row in rows]),
        finished=np.array([True, True, False, True]),
    )
    service = RewardService(RewardConfig(), tokenizer, Conventions(), reasoning=True)
    (scores,) = service.score([Target(action="open gripper", grippers=[True])], [samples])
    assert scores.invalid == [None, "no action marker", "unfinished", "unknown phrase"]
    assert scores.rewards.tolist() == [-1, -1001, -1001, -1001]
