import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egolap.config.model import BOS, EOS, PAD, Conventions
from egolap.errors import UserError
from egolap.language import frames, grammar, prompt, tokens
from egolap.language.grammar import Invalid

LAP = Conventions(rotation_step_deg=10)
ARM = st.tuples(*[st.floats(-300, 300)] * 3, *[st.floats(-180, 180)] * 3, st.floats(0, 1))
CODEC = tokens.Tokenizer(tokens.fit_tokenizer(["put the cup down", "it is heavy"], Conventions(), 700), Conventions())


@pytest.mark.parametrize(
    ("motion", "text"),
    [
        (
            [[5, 2, -3, 14, 16, -26, 0]],
            "move forward 5 cm, move down 3 cm, move left 2 cm, tilt left 10 degrees, tilt back 20 degrees, "
            "rotate clockwise 30 degrees, close gripper",
        ),
        (
            [[-1, -1, 1, -10, -10, 10, 0.49]],
            "move back 1 cm, move up 1 cm, move right 1 cm, tilt right 10 degrees, tilt forward 10 degrees, "
            "rotate counterclockwise 10 degrees, close gripper",
        ),
        ([[0, 0, 0, 0, 0, 0, 1]], "open gripper"),
        ([[2.5, 0.5, 3.5, 0, 0, 0, 1]], "move forward 2 cm, move up 4 cm, open gripper"),
        (
            [[5, 0, 0, 0, 0, 0, 0], [-5, 0, 0, 0, 0, 0, 1]],
            "Left arm: move forward 5 cm, close gripper. Right arm: move back 5 cm, open gripper",
        ),
    ],
)
def test_writer_says_what_lap_says(motion, text):
    assert grammar.write(np.array(motion, float), [None] * len(motion), LAP) == text


@given(st.lists(ARM, min_size=1, max_size=2), st.booleans(), st.booleans())
def test_parsing_undoes_writing_up_to_the_grid(arms, maintain, open_now):
    motion, now = np.array(arms), [open_now] * len(arms)
    parsed = np.array(grammar.parse(grammar.write(motion, now, Conventions(maintain_gripper=maintain)), now))
    assert (np.abs(parsed - motion) <= np.array([0.5] * 3 + [2.5] * 3 + [0.5]) + 1e-9).all()
    assert (parsed[:, 3:6] % 5 == 0).all()


def test_maintain_is_written_only_for_no_change():
    motion = np.array([[0.0] * 6 + [1], [0.0] * 7])
    text = grammar.write(motion, [True, True], Conventions(maintain_gripper=True))
    assert text == "Left arm: maintain gripper. Right arm: close gripper"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("move up 1234567 cm, open gripper", Invalid.PHRASE),
        ("move up 1.1234567 cm, open gripper", Invalid.PHRASE),
        ("move up ٣ cm, open gripper", Invalid.PHRASE),
        ("move bac\u212a 3 cm, open gripper", Invalid.PHRASE),  # the Kelvin sign, whose lower case is k
        ("move up 1e3 cm, open gripper", Invalid.PHRASE),
        ("open gripper..", Invalid.PHRASE),
        ("open gripper,", Invalid.PHRASE),
        ("move back 1 cm, move backward 1 cm, open gripper", Invalid.REPEAT),
        ("move up 3 cm", Invalid.NO_GRIPPER),
        ("maintain gripper", Invalid.UNKNOWN_GRIPPER),
        ("Left arm: open gripper", Invalid.ARMS),
    ],
)
def test_parser_names_the_fault(text, reason):
    assert grammar.parse(text, [None]) is reason


def test_parser_forgives_case_space_order_and_a_period():
    text = "\n RIGHT  arm:open gripper ,move backward 0.5 cm.Left arm: close\tgripper . "
    assert grammar.parse(text, [None, None]) == [[0] * 7, [-0.5, 0, 0, 0, 0, 0, 1]]


def test_backward_is_back_for_a_tilt_too():
    assert grammar.parse("tilt backward 5 degrees, open gripper", [None]) == [[0, 0, 0, 0, 5, 0, 1]]


def test_backward_means_back():
    assert grammar.parse("tilt backward 5 degrees, move backward 2 cm, open gripper", [None]) == [
        [-2, 0, 0, 0, 5, 0, 1]
    ]


@pytest.mark.parametrize(
    ("left", "right", "reason"),
    [
        ("open gripper, open gripper", "wave", Invalid.PHRASE),
        ("move up 1 cm", "move up 1 cm, move down 1 cm", Invalid.REPEAT),
        ("maintain gripper", "move up 1 cm", Invalid.NO_GRIPPER),
    ],
)
def test_of_two_faults_the_same_one_is_named_whichever_arm_has_it(left, right, reason):
    assert grammar.parse(f"Left arm: {left}. Right arm: {right}", [None, None]) is reason
    assert grammar.parse(f"Left arm: {right}. Right arm: {left}", [None, None]) is reason


def test_motion_in_a_turned_frame():
    quarter = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])  # faces world +y
    roll = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])
    origin = np.array([1.0, 1, 0])
    start = frames.into_frame(origin, quarter, origin, quarter)
    end = frames.into_frame(origin, quarter, np.array([1.0, 3, 0.5]), quarter @ roll)
    np.testing.assert_allclose(frames.displacement(*start, *end), [2, 0, 0.5, np.pi / 2, 0, 0], atol=1e-12)
    np.testing.assert_array_equal(frames.six_d(quarter), [0, 1, 0, -1, 0, 0])


def test_prompt():
    state = np.array([-1.2, -1, -0.5, 0, 0.5, 0.999, 1, 1.5, 0.25, -0.25])
    assert prompt.write_prompt(" Pick_up the cup. ", "base", state) == (
        "Task: Pick up the cup, predict the robot's action in the robot base frame; "
        "State: 0 0 64 128 192 255 255 255 160 96; Answer: "
    )


@given(st.text() | st.sampled_from(["<eos>", "a <pad> 1000 cm, move up"]))
def test_any_text_survives_the_fitted_tokenizer_as_text(text):
    ids = CODEC.encode(text)
    assert CODEC.decode([ids]) == [text]
    assert not {PAD, EOS, BOS} & set(ids)


@pytest.mark.parametrize(
    ("rationale", "learn", "given_text", "supervised_text"),
    [
        ("", True, "Action:", " open gripper<eos>"),
        ("it is heavy", False, "Reason: it is heavy Action:", " open gripper<eos>"),
        ("it is heavy", True, "Reason:", " it is heavy Action: open gripper<eos>"),
    ],
)
def test_which_target_tokens_get_loss(rationale, learn, given_text, supervised_text):
    ids, supervised = map(np.array, CODEC.target("open gripper", rationale, learn))
    assert CODEC.decode([ids[~supervised].tolist(), ids[supervised].tolist()]) == [given_text, supervised_text]


def test_long_text_is_bounded():
    ids, _ = CODEC.target("open gripper", "heavy " * 5000, True)
    assert len(ids) < 600
    assert CODEC.decode([ids])[0].endswith(" Action: open gripper<eos>")
    with pytest.raises(UserError, match="shorten"):
        CODEC.prompt("cup " * 5000)
