"""Sampling under the grammar: the automaton against the writer and the parser, and log-probs against the oracle."""

import collections
import functools
import itertools

import jax
import numpy as np
import plain
import pytest
import tokenizers
import torch
from commands import here, rows
from hypothesis import given
from hypothesis import strategies as st

from egolap.config.grpo import LossConfig, SamplingConfig
from egolap.config.jobs import GrpoConfig
from egolap.config.model import EOS, Conventions
from egolap.errors import UserError
from egolap.language import grammar
from egolap.language.automaton import MAX_MAGNITUDE, build_automaton
from egolap.language.tokens import SPECIAL, Tokenizer, fit_tokenizer
from egolap.learner import gradients
from egolap.model import decoding, head, tree, trunk, vision
from egolap.rewards.service import RewardService
from egolap.rollouts import Completions, Group, Target

CONVENTIONS = {
    "markers": Conventions(),
    "no markers": Conventions(action_marker="", reason_marker="", maintain_gripper=True, translation_step_cm=0.5),
    "coarse": Conventions(translation_step_cm=100, rotation_step_deg=90),  # few enough actions to list
}
TEMPERATURE = 0.7


@functools.cache
def tokenizer_json(kind, conventions):
    if kind == "fitted":
        return fit_tokenizer(["put the cup down", "move it to the left"], CONVENTIONS[conventions], 700)
    # As PaliGemma's: a space belongs to the word after it, and each digit and mark stands alone.
    digitwise = tokenizers.Tokenizer(tokenizers.models.BPE())
    digitwise.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    digitwise.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("▁?[A-Za-z]+|."), "isolated")
    digitwise.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.Replace("▁", " ")])
    phrases = [f"{axis.positive} {axis.negative} {axis.unit}" for axis in grammar.AXES]
    texts = [*phrases, *grammar.GRIPPER_PHRASES, *grammar.ARM_LABELS, "Reason: Action: 0123456789.,"]
    digitwise.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(special_tokens=list(SPECIAL), vocab_size=130))
    return digitwise.to_str()


@functools.cache
def setup(kind, conventions, **sampling):
    tokenizer = Tokenizer(tokenizer_json(kind, conventions), CONVENTIONS[conventions])
    return tokenizer, build_automaton(tokenizer, SamplingConfig(grammar=True, **sampling))


def target_tokens(tokenizer, motion, rationale=""):
    """The part of a training target that a completion must say."""
    action = grammar.write(motion, [True] * len(motion), tokenizer.conventions)
    return tokenizer.target(action, rationale)[0][len(tokenizer.marker("reasoning" if rationale else "action")) :]


@pytest.mark.parametrize("arms", [1, 2])
@pytest.mark.parametrize("kind", ["fitted", "digitwise"])
@pytest.mark.parametrize(
    ("conventions", "sampling"),
    [
        ("markers", {"max_tokens": 24}),
        ("no markers", {"max_tokens": 128}),
        ("markers", {"mode": "reasoning", "max_tokens": 24, "reasoning_tokens": 30}),
        ("markers", {"mode": "reasoning", "max_tokens": 24, "reasoning_tokens": 1}),
    ],
)
def test_random_walks_finish_in_time_and_are_valid(kind, conventions, sampling, arms):
    tokenizer, automaton = setup(kind, conventions, **sampling)
    rng, config = np.random.default_rng(0), SamplingConfig(**sampling)
    states, tokens = automaton.start([arms] * 100), np.zeros((100, config.limit), int)
    for position in range(config.limit):
        allowed = automaton.allowed(states, np.array(position), np.arange(tokenizer.size))
        tokens[:, position] = (allowed * rng.random(allowed.shape)).argmax(-1)
        states = automaton.step(states, tokens[:, position])
    walks = Completions(tokens=tokens, lengths=(tokens == EOS).argmax(-1) + 1, finished=(tokens == EOS).any(-1))
    service = RewardService(
        GrpoConfig().rewards, tokenizer_json(kind, conventions), tokenizer.conventions, config.mode == "reasoning"
    )
    target = Target(action=grammar.write(np.zeros((arms, 7)), [True] * arms, Conventions()), grippers=[True] * arms)
    (scores,) = service.score([target], [walks])
    assert scores.invalid == [None] * 100
    assert len(set(scores.texts)) > 30


def amounts(unit):
    return [st.just(0.0) | st.floats(-MAX_MAGNITUDE[unit], MAX_MAGNITUDE[unit])] * 3


@pytest.mark.parametrize("kind", ["fitted", "digitwise"])
@pytest.mark.parametrize(("conventions", "rationale"), [("markers", ""), ("markers", "move it"), ("no markers", "")])
@given(st.lists(st.tuples(*amounts("cm"), *amounts("degrees"), st.floats(0, 1)), min_size=1, max_size=2))
def test_every_training_target_is_accepted(kind, conventions, rationale, motion):
    tokenizer, automaton = setup(kind, conventions, mode="reasoning" if rationale else "action", max_tokens=256)
    state = automaton.start([len(motion)])
    for position, token in enumerate(target_tokens(tokenizer, np.array(motion), rationale)):
        assert automaton.allowed(state, np.array(position), np.array([token])).all()
        state = automaton.step(state, np.array([token]))


@functools.cache
def short_actions(arms):
    """The tokens of all the coarse actions that take at most nine, listed by the writer and not by the automaton."""
    tokenizer, actions = setup("fitted", "coarse")[0], []
    steps = np.tile([100, 100, 100, 90, 90, 90], arms)
    for count in range(5 - arms):
        for axes in map(list, itertools.combinations(range(6 * arms), count)):
            for multiples in itertools.product([-2, -1, 1, 2], repeat=count):
                motion = np.zeros(6 * arms)
                motion[axes] = steps[axes] * multiples
                for grippers in itertools.product([0, 1], repeat=arms):
                    actions.append(target_tokens(tokenizer, np.column_stack([motion.reshape(arms, 6), grippers])))
    return actions


@functools.cache
def continuations(arms, room):
    following = collections.defaultdict(set)
    for action in short_actions(arms):
        for position, token in enumerate(action if len(action) <= room else []):
            following[tuple(action[:position])].add(token)
    return following


def oracle_mask(tokenizer, sampling, arms, completion, vocabulary):
    mask, start = np.zeros((len(completion), vocabulary), bool), 0
    if sampling.mode == "reasoning":
        (marker,) = tokenizer.encode(" Action:")
        start = completion.index(marker) + 1
        mask[:start] = np.arange(vocabulary) != EOS
        if start == sampling.reasoning_tokens:
            mask[start - 1] = np.arange(vocabulary) == marker
    for position in range(start, len(completion)):
        mask[position, list(continuations(arms, sampling.limit - start)[tuple(completion[start:position])])] = True
    return torch.tensor(mask)


@pytest.mark.parametrize(
    ("settings", "block_rows"),
    [
        pytest.param({"max_tokens": 9}, head.BLOCK_ROWS, marks=pytest.mark.long),
        ({"mode": "reasoning", "max_tokens": 7, "reasoning_tokens": 3}, 300),
    ],
)
def test_log_probs_and_gradients_equal_the_oracles(settings, block_rows, monkeypatch):
    monkeypatch.setattr(head, "BLOCK_ROWS", block_rows)
    sampling, (tokenizer, automaton) = SamplingConfig(**settings), setup("fitted", "coarse", **settings)
    dimensions = plain.MODEL.trunk.model_copy(update={"vocabulary": 701})
    model = plain.MODEL.model_copy(update={"trunk": dimensions})
    weights, marker, arms = plain.random_weights(0, model), tokenizer.marker(sampling.mode), [1, 2]
    rng = np.random.default_rng(0)
    pixels, prompts = rng.integers(0, 256, (2, 1, 12, 12, 3), np.uint8), rng.integers(3, 150, (2, 4))
    uniforms = rng.random((2, 20, sampling.limit), np.float32)
    uniforms[:, 0] = decoding.GREEDY
    uniforms[:, 6:, :4] = uniforms[:, 5:6, :4]  # duplicates, so that some steps run with fewer rows

    @jax.jit
    def sample(weights, starts):
        inputs = vision.observe(model.vision, weights, pixels, np.ones((2, 1), bool), prompts, prompts > 0)
        prefix = trunk.encode_prefix(dimensions, weights, inputs)
        arguments = jax.numpy.array(marker), jax.numpy.array(uniforms), TEMPERATURE
        return inputs, prefix, decoding.decode(dimensions, weights, prefix, *arguments, False, True, automaton, starts)

    inputs, prefix, decoded = sample(weights, automaton.start(arms))
    tokens, logprobs, lengths, finished = jax.device_get(decoded)
    assert finished.all()
    pack = functools.partial(tree.pack, marker, chunk_tokens=40, automaton=automaton)
    score = jax.jit(functools.partial(tree.score, dimensions, temperature=TEMPERATURE, automaton=automaton))
    np.testing.assert_allclose(score(weights, prefix, pack(tokens, lengths)), logprobs, atol=1e-4)

    advantages = rng.normal(size=lengths.shape)
    reference = logprobs + rng.normal(0, 0.3, logprobs.shape).astype(np.float32)
    network, losses = plain.network(weights, model), []
    for (b, g), length in np.ndenumerate(lengths):
        completion = tokens[b, g, :length].tolist()
        logits = plain.forward(network, pixels[b], prompts[b].tolist(), marker + completion).logits[0, -length - 1 : -1]
        logits = logits.masked_fill(~oracle_mask(tokenizer, sampling, arms[b], completion, 701), -torch.inf)
        new = (logits / TEMPERATURE).log_softmax(-1)[range(length), completion]
        np.testing.assert_allclose(logprobs[b, g, :length], new.detach(), atol=1e-4)
        assert g > 0 or completion == logits.argmax(-1).tolist()
        losses.append(plain.grpo_loss(new, new.detach(), torch.tensor(reference[b, g, :length]), advantages[b, g]))
    torch.stack(losses).mean().backward()

    groups = [
        Group(
            completions=Completions(tokens=tokens[b], lengths=lengths[b], finished=finished[b]),
            features=np.asarray(inputs.features[b]),
            prompt=prompts[b].tolist(),
            sampler_logprobs=logprobs[b],
            reference_logprobs=reference[b],
        )
        for b in (0, 1, 1)  # the last only fills the shape
    ]
    batch = gradients.assemble(groups, advantages[[0, 1, 1]], np.array([0.5, 0.5, 0]), pack, model.vision)
    trainable = {name: value for name, value in weights.items() if name.startswith("trunk.")}
    accumulate = functools.partial(
        gradients.accumulate, dimensions, LossConfig(), TEMPERATURE, False, automaton=automaton
    )
    found, _ = jax.jit(accumulate)(jax.tree.map(np.zeros_like, trainable), trainable, {}, batch, True)
    plain.assert_close(found, plain.gradients(network, trainable))


@pytest.mark.parametrize("settings", [["sampling.mode=action", "fleet.share_prefix=true"], ["sampling.mode=reasoning"]])
@pytest.mark.slow
def test_a_run_has_no_invalid_completion(grpo, tmp_path, settings):
    job = ["steps=2", "fleet.actors=0", "fleet.staleness=0", "validation.every=2", "sampling.grammar=true"]
    here(*grpo, "--out", tmp_path, *job, *settings)
    first, last = [row for row in rows(tmp_path) if "sampler_mismatch" in row]
    assert first["kl"] < 1e-8  # so the reference is renormalised as the learner is
    assert max(first["sampler_mismatch"], last["sampler_mismatch"]) < 1e-5
    rates = {(key, value) for row in rows(tmp_path) for key, value in row.items() if key.endswith("invalid_rate")}
    assert len(rates) > 1  # validation's too
    assert {value for _, value in rates} == {0}


@pytest.mark.parametrize("sampling", [{"backend": "vllm"}, {"ignore_eos": True}])
def test_settings_that_cannot_follow_the_grammar_are_refused(sampling):
    with pytest.raises(ValueError, match=r"set sampling\.grammar=false"):
        GrpoConfig(sampling={"grammar": True} | sampling)


def test_too_little_room_for_any_action_is_refused():
    _, automaton = setup("fitted", "markers", max_tokens=4)
    automaton.start([1])
    with pytest.raises(UserError, match="max_tokens is too small"):
        automaton.start([1, 2])
