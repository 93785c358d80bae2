"""The second trunk family, and pre-training that a small machine can afford."""

import functools

import jax
import numpy as np
import plain
import pytest
import tokenizers
import torch
import transformers as hf
from commands import TESTS, egolap, here, outcome, rows
from hypothesis import given
from hypothesis import strategies as st
from ours import generate
from test_conversion import load, logprobs, tensors_in

from egolap import hub
from egolap.checkpoints import manifest
from egolap.config.hardware import RoleConfig
from egolap.config.model import AdaptConfig
from egolap.data import images
from egolap.data.dataset import Dataset
from egolap.data.observation import ObservationBatch
from egolap.data.padding import pad
from egolap.errors import UserError
from egolap.language import pruning
from egolap.language.prompt import write_prompt
from egolap.model import decoding, vision, weights
from egolap.policy import Policy, Request
from egolap.pretrain import adaptation
from egolap.training.feature_cache import FeatureCache
from egolap.training.mesh import Mesh

RELEASED = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPECIAL = ["<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
PIXELS = np.random.default_rng(0).integers(256, size=(2, 12, 12, 3), dtype=np.uint8)
JOB = """
precision = "float32"
validation = { every = 0, observations = 4 }
feature_cache_gib = 1
[pretrain]
steps = 4
batch_size = 4
checkpoint.every = 2
insulation = false
lora.rank = 2
freeze_vision = true
adapt = { layers = 1, vision_layers = 1, image_size = 6, vocabulary = 500, state_token = true }
model.expert = { width = 8, mlp_width = 8 }
optimizer = { learning_rate = 0.03, warmup_steps = 0 }
augmentation = { crop = 1, rotation_deg = 0, colour = 0, wrist_dropout = 0.5 }
[grpo]
steps = 2
observations = 2
fleet.actors = 0
lora.rank = 2
sampling = { group_size = 4, max_tokens = 96, grammar = true }
optimizer.learning_rate = 0.01
"""


@functools.cache
def bpe():
    """Like SmolVLM's: bytes, single digits, and special tokens at both ends."""
    tokenizer, split = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = split.Sequence([split.Digits(True), split.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=896, special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=split.ByteLevel.alphabet(), show_progress=False,
    )  # fmt: skip
    tokenizer.train([str(TESTS.parent / "docs/method.md")], trainer)
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random SmolVLM that transformers saved, in `source`, and its import, in `in`."""
    folder = tmp_path_factory.mktemp("smolvlm")
    model = plain.SMOL.model_copy(update={"trunk": plain.SMOL.trunk.model_copy(update={"vocabulary": 900})})
    network = plain.network(plain.random_weights(0, model), model)
    network.config.image_token_id = bpe().token_to_id("<image>")
    network.save_pretrained(folder / "source")
    bpe().save(str(folder / "source/tokenizer.json"))
    here("import", folder / "source", "--out", folder / "in")
    (folder / "job.toml").write_text(JOB)
    return folder, network


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/egolap/features"


def their_inputs(folder, pictures, text, **options):
    """The call that docs/weights.md gives."""
    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
    processor = hf.AutoProcessor.from_pretrained(folder, **options)
    chat = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=chat, images=[list(pictures)], return_tensors="pt")


def their_logprobs(network, inputs, tokens):
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens])], 1)
    with torch.no_grad():
        return network(ids, pixel_values=inputs["pixel_values"]).logits[0, -len(tokens) - 1 : -1].log_softmax(-1)


def assert_equal_files(found, expected):
    found, expected = tensors_in(found), tensors_in(expected)
    assert found.keys() == expected.keys()
    assert all(found[key].dtype == value.dtype and torch.equal(found[key], value) for key, value in expected.items())


@pytest.mark.peers
def test_released_weights_on_a_real_frame(recordings, tmp_path):
    import av

    with av.open(min(recordings.glob("cr5_banana/videos/**/*.mp4"))) as video:
        frame = images.letterbox(next(video.decode(video=0)).to_ndarray(format="rgb24"), 512)
    folder, question = hub.fetch(RELEASED, "model", ["*.json", "*.safetensors"]), "What is on the table?"
    here("import", RELEASED, "--out", tmp_path / "in")
    here("export", tmp_path / "in", "--out", tmp_path / "out")
    assert_equal_files(tmp_path / "out", folder)

    metadata, tensors = load(tmp_path / "in", dtype="float32")
    tokenizer = metadata.processor().tokenizer
    batch = ObservationBatch(*pad([frame[None]]), *pad([tokenizer.prompt(question)], 24))
    uniforms = np.float32([[[decoding.GREEDY] * 10, np.random.default_rng(0).random(10)]])
    drawn = jax.jit(functools.partial(generate, metadata.model, [-1]))(tensors, batch, uniforms)[1]
    tokens, found, lengths, _ = (np.asarray(each[0]) for each in drawn)

    inputs = their_inputs(folder, [frame], question, do_image_splitting=False, size={"longest_edge": 512})
    exported = their_inputs(tmp_path / "out", [frame], question)
    assert all(torch.equal(inputs[key], exported[key]) for key in ("input_ids", "pixel_values"))
    network = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert (
        network.config.text_config.rope_parameters == hf.AutoConfig.from_pretrained(folder).text_config.rope_parameters
    )
    for row, length in enumerate(lengths):
        ids = tokens[row, :length].tolist()
        expected = their_logprobs(network, inputs, ids)
        error = np.abs(found[row, :length] - expected[range(length), ids].numpy()).max()
        print(tokenizer.decode([ids]), "largest error", error)
        assert error < 1e-3 and (row > 0 or expected.argmax(-1).tolist() == ids)


def test_it_comes_in_and_goes_back_with_a_processor_that_gives_our_inputs(tiny, tmp_path):
    folder, network = tiny
    here("export", folder / "in", "--out", tmp_path / "out")
    assert_equal_files(tmp_path / "out", folder / "source")
    with pytest.raises(UserError, match="openpi has only PaliGemma"):
        here("export", folder / "in", "--format", "openpi", "--out", tmp_path / "no")
    metadata, tensors = load(folder / "in")
    tokenizer, text = metadata.processor().tokenizer, write_prompt("wipe 2 cups", "tool", np.zeros(2))
    marker, action = tokenizer.marker("action"), tokenizer.target("move up 2 cm")[0][-4:]
    inputs = their_inputs(tmp_path / "out", PIXELS, text)
    found = logprobs(metadata.model, tensors, PIXELS, tokenizer.prompt(text), marker, action)
    for each in (network, hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")):
        np.testing.assert_allclose(
            found, their_logprobs(each, inputs, marker + action)[range(-4, 0), action], atol=1e-4
        )
    assert action[-1] == bpe().token_to_id("<end_of_utterance>") and action[-1] not in tokenizer.encode(SPECIAL[-1])


def test_an_absent_camera_takes_its_template_tokens_with_it():
    tensors, prompt = plain.random_weights(1, plain.SMOL), [5, 6, 7]
    batch = ObservationBatch(PIXELS[None], np.array([[False, True]]), *pad([prompt], 8))
    uniforms = np.random.default_rng(0).random((1, 1, 4), np.float32)
    drawn = jax.jit(functools.partial(generate, plain.SMOL, [9], ignore_eos=True))(tensors, batch, uniforms)[1]
    expected = plain.logprobs(plain.network(tensors, plain.SMOL), PIXELS[1:], prompt, [9], drawn.tokens[0, 0])
    np.testing.assert_allclose(drawn.logprobs[0, 0], expected.detach(), atol=1e-4)


@given(st.text(), st.integers(330, 900))
def test_a_pruned_tokenizer_splits_needed_text_as_before_and_loses_no_text(text, size):
    needed = bpe().encode(" the completion's advantage")
    pruned = pruning.prune(bpe(), needed.ids, size)
    assert size <= pruned.get_vocab_size() <= size + 4
    assert pruned.encode(" the completion's advantage").tokens == needed.tokens
    assert pruned.decode(pruned.encode(text).ids, skip_special_tokens=False) == text
    assert pruned.encode("<image>").ids == [pruned.get_vocab_size() - 2]


def test_an_adapted_model_computes_what_transformers_does_with_fewer_layers_and_a_smaller_image(tiny):
    folder, network = tiny
    before = manifest.find(folder / "in").metadata
    after = adaptation.adapted(AdaptConfig(layers=1, image_size=6, vocabulary=500), before, [" the cup"])
    read = adaptation.AdaptedWeights(folder / "in", after, 0).read
    tensors = read(weights.part(after.model, "vision", "trunk"), "float32")
    small, old, new = PIXELS[:1, :6, :6], before.processor().tokenizer, after.processor().tokenizer
    found = logprobs(after.model, tensors, small, new.prompt(" the cup"), [-1], [new.eos])

    image = [network.config.image_token_id if token < 0 else token for token in before.model.vision.template(1)]
    del image[-4:-1]  # one token, and not four
    pixels = torch.tensor(small / 127.5 - 1, dtype=torch.float32).permute(0, 3, 1, 2)[None]
    ids = torch.tensor([image + old.prompt(" the cup")])
    states = network(ids, pixel_values=pixels, output_hidden_states=True).hidden_states[1]
    logits = network.lm_head(network.model.text_model.norm(states[0, -1])).detach()
    kept = [bpe().token_to_id(token) for token in tokenizers.Tokenizer.from_str(after.tokenizer).get_vocab()]
    assert len(kept) < 510
    np.testing.assert_allclose(found, logits[old.eos] - logits[kept].logsumexp(0), atol=1e-4)


@pytest.mark.slow
def test_adapters_on_cached_features_resume_exactly_and_go_on_to_grpo_and_a_policy(tiny, sft, tmp_path, cache):
    job = [tiny[0] / "job.toml", "--data", sft / "data"]
    pretrain = ["pretrain", *job, "--init", tiny[0] / "in"]
    here(*pretrain, "--out", tmp_path / "parts", "steps=2")
    here(*pretrain, "--out", tmp_path / "whole")
    stored = sorted(cache.glob("*/*"))
    stored[0].write_bytes(stored[0].read_bytes()[:-4] + bytes(4))
    here(*pretrain, "--out", tmp_path / "parts", "steps=4")
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert sorted(cache.glob("*/*")) == stored

    (_, start), (metadata, trained) = load(tiny[0] / "in"), load(tmp_path / "whole")
    assert np.linalg.matrix_rank(trained["trunk.0.k.kernel"] - start["trunk.0.k.kernel"], tol=1e-5) == 2
    np.testing.assert_array_equal(trained["vision.projector.kernel"], start["vision.projector.kernel"])
    assert trained.keys() == weights.parameter_specs(metadata.model).keys()

    grpo = ["grpo", *job, "--init", tmp_path / "whole"]
    with pytest.raises(UserError, match="vLLM back end has only PaliGemma"):
        here(*grpo, "sampling.backend=vllm", "sampling.grammar=false", "--out", tmp_path / "rl")
    here(*grpo, "--out", tmp_path / "rl")
    assert all(row["invalid_rate"] == 0 and row["sampler_mismatch"] < 1e-5 for row in rows(tmp_path / "rl"))
    seen = Dataset(sft / "data").train[0].observation
    (answer,) = Policy(tmp_path / "rl").answer([Request(seen.instruction, seen.images, seen.state)])
    assert answer.actions.shape == (30, 14) and np.isfinite(answer.actions).all()


@pytest.mark.long
def test_the_cache_and_sharding_change_nothing_but_rounding(tiny, sft, tmp_path, cache):
    pretrain = ["pretrain", tiny[0] / "job.toml", "--data", sft / "data", "--init", tiny[0] / "in"]
    grpo = ["grpo", tiny[0] / "job.toml", "--data", sft / "data", "--init", tmp_path / "sft", "steps=1"]
    for command, name, key in ((pretrain, "sft", "loss"), (grpo, "rl", "gradient_norm")):
        here(*command, "feature_cache_gib=0", "--out", tmp_path / name)
        egolap(*command, "learner.devices=2", "--out", tmp_path / f"sharded-{name}")
        one, two = ([row[key] for row in rows(tmp_path / each)] for each in (name, f"sharded-{name}"))
        assert two == pytest.approx(one, rel=1e-3) and min(one) > 0
    assert list(cache.glob("*/*"))


@pytest.mark.long
def test_the_expert_learns_from_task_success(tiny, sft, tmp_path, cache):
    here("pretrain", tiny[0] / "job.toml", "--data", sft / "data", "--init", tiny[0] / "in", "--out", tmp_path / "sft")
    here("rl", "smoke", "episodes=8", "fleet.actors=0", "--init", tmp_path / "sft", "--out", tmp_path / "rl")
    before, after = (load(tmp_path / name)[1]["expert.out.kernel"] for name in ("sft", "rl"))
    assert np.isfinite(after).all() and not np.array_equal(before, after)


def test_cached_features_have_the_same_bits_in_any_company_and_stop_at_the_limit(cache):
    tensors, mesh = plain.random_weights(0, plain.SMOL), Mesh.create("learner", RoleConfig())
    pixels = np.random.default_rng(0).integers(256, size=(9, 1, 12, 12, 3), dtype=np.uint8)

    def features(pixels, tensors=tensors):
        def read(names, dtype):
            return {name: tensors[name] for name in names}

        room_for_three = 3.5 * 4 * 20 * 4 / 2**30
        batch = ObservationBatch(pixels, *[None] * 3)
        return FeatureCache(plain.SMOL, read, mesh, "float32", room_for_three).attach(batch).encoded

    first = features(pixels)
    np.testing.assert_array_equal(features(pixels[::-1]), first[::-1])
    assert len(list(cache.glob("*/*"))) == 3
    expected = vision.encode_images(plain.SMOL.vision, jax.device_put(tensors), jax.numpy.asarray(pixels, float))
    np.testing.assert_allclose(first, expected, atol=1e-5)
    doubled = tensors | {"vision.projector.kernel": 2 * tensors["vision.projector.kernel"]}
    np.testing.assert_allclose(features(pixels, doubled), 2 * first, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["freeze_vision=false"], "feature_cache_gib needs freeze_vision=true"),
        (["augmentation.shift=1"], "feature_cache_gib needs"),
        (["adapt.image_size=8"], "must divide image_size"),
        (["adapt.vocabulary=270"], r"adapt.vocabulary is 270, but .* need \d+"),
    ],
)
def test_what_cannot_work_is_refused(tiny, sft, tmp_path, settings, message):
    job = ["pretrain", tiny[0] / "job.toml", "--data", sft / "data", "--out", tmp_path / "run"]
    with pytest.raises(UserError, match=message):
        here(*job, *settings, "--init", tiny[0] / "in")
    assert not (tmp_path / "run").exists()


def test_only_a_base_model_is_adapted(tiny, sft, tmp_path):
    job = ["pretrain", tiny[0] / "job.toml", "--data", sft / "data", "--out", tmp_path / "run", "adapt.image_size=0"]
    with pytest.raises(UserError, match="set base, or pass --init"):
        here(*job)
    with pytest.raises(UserError, match="has learnt robots already"):
        here(*job, "--init", sft)
