import functools
import io
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import plain
import psutil
import pytest
import safetensors.torch
import sentencepiece
import tokenizers
import torch
import transformers as hf
from commands import TESTS, egolap, finish, here, launch, rows
from ours import encode, generate
from plain import MODEL
from recording import write_recording

from egolap import hub
from egolap.checkpoints import manifest, store
from egolap.config.model import ModelConfig, VisionConfig
from egolap.conversion.hf import to_ours
from egolap.conversion.paligemma import PALIGEMMA
from egolap.data import images
from egolap.data.dataset import Dataset
from egolap.data.mixture import Mixture
from egolap.data.observation import ObservationBatch
from egolap.data.padding import pad
from egolap.errors import UserError
from egolap.language.tokens import REPEAT_LAST_PROMPT_TOKEN, SPECIAL, Tokenizer
from egolap.model import expert, tree, vision, weights
from egolap.policy import Policy
from egolap.vla import VLA

OPENPI = TESTS / "data/openpi"
PROMPT, MARKER, TEXT = [2, 40, 41, 7, 99], [17], [5, 120, 33, 1]


def load(checkpoint, **options):
    found = manifest.find(checkpoint)
    return found.metadata, store.load(found.folder / manifest.WEIGHTS, **options)


def batch_of(pixels, prompt):
    return ObservationBatch(*pad([pixels]), *pad([prompt], 8))


def logprobs(model, tensors, pixels, prompt, marker, text):
    def score(tensors, batch, packed):
        return tree.score(model.trunk, tensors, encode(model, tensors, batch), packed, 1.0)

    packed = tree.pack(marker, np.array([[text]]), np.array([[len(text)]]), 8)
    return jax.jit(score)(tensors, batch_of(pixels, prompt), packed)[0, 0]


def pictures(model, count=2):
    return np.random.default_rng(0).integers(256, size=(count, *[model.vision.image_size] * 2, 3), dtype=np.uint8)


def write_tokenizer(folder):
    words = {word: i for i, word in enumerate([*SPECIAL, "<unk>", *map(str, range(146))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def tensors_in(folder):
    found = {}
    for file in folder.glob("*.safetensors"):
        found |= safetensors.torch.load_file(file)
    return found


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """As on the hub: shards, and rows after the vocabulary of which the first stands for an image."""
    folder = tmp_path_factory.mktemp("pali gemma")
    padded = MODEL.model_copy(update={"trunk": MODEL.trunk.model_copy(update={"vocabulary": 160})})
    network = plain.network(plain.random_weights(0, padded), padded)
    network.config.image_token_index = 150
    network.save_pretrained(folder, max_shard_size="20KB")
    write_tokenizer(folder)
    return folder, network


def rewritten(source, folder, change):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    safetensors.torch.save_file(change(tensors_in(source)), folder / "model.safetensors")
    return folder


def assert_same_bits(found, expected):
    found, expected = ({PALIGEMMA.respell(key): value for key, value in each.items()} for each in (found, expected))
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert found[key].dtype == value.dtype and torch.equal(found[key], value), key


def test_paligemma_comes_in_and_goes_back_bit_for_bit(released, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 20_000)
    folder, network = released
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert here("import", folder, "--out", tmp_path / "in")["parameters"] == network.num_parameters()
    metadata, tensors = load(tmp_path / "in")
    assert (metadata.model.trunk, metadata.model.vision) == (MODEL.trunk, MODEL.vision)
    logits = plain.forward(network, pictures(MODEL), PROMPT, MARKER + TEXT).logits[0, -5:-1, :150]
    expected = logits.log_softmax(-1)[range(4), TEXT].detach()
    np.testing.assert_allclose(
        logprobs(metadata.model, tensors, pictures(MODEL), PROMPT, MARKER, TEXT), expected, atol=1e-4
    )
    assert max(Tokenizer(metadata.tokenizer, metadata.conventions).encode("7 <image>")) < 150

    here("export", tmp_path / "in", "--out", tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(folder))
    again = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert torch.equal(plain.forward(again, pictures(MODEL), PROMPT, MARKER + TEXT).logits[0, -5:-1, :150], logits)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out").convert_tokens_to_ids("<image>") == 150


@pytest.mark.parametrize("spelling", ["hub", "4.53", "5"])
def test_every_spelling_and_bfloat16(released, tmp_path, spelling):
    state = {key: value.bfloat16().clone() for key, value in released[1].state_dict().items()}
    if spelling != "5":
        state = {key.replace("vision_tower.", "vision_tower.vision_model."): value for key, value in state.items()}
    if spelling == "hub":
        state = {
            k[6:].replace("language_model.", "language_model.model."): v for k, v in state.items() if "lm_" not in k
        }
    here("import", rewritten(released[0], tmp_path / "source", lambda _: state), "--out", tmp_path / "in")
    here("export", tmp_path / "in", "--out", tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), {k: v.bfloat16() for k, v in tensors_in(released[0]).items()})


def spoil(tensors, part, change):
    key = next(key for key in sorted(tensors) if part in key)
    return {k: v for k, v in (tensors | {key: change(tensors[key])}).items() if v is not None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t | {"vision_tower.head.probe": torch.ones(2)},
            "no place for: vision_tower.vision_model.head.probe",
        ),
        (lambda t: spoil(t, "1.mlp.up_proj", lambda _: None), r"lacks tensors: \S+layers.1.mlp.up_proj.weight"),
        (lambda t: spoil(t, "o_proj", lambda x: x.T.contiguous()), r"o_proj.weight has shape \(32, 20\)"),
        (lambda t: spoil(t, "o_proj", lambda x: x / 0), "trunk.0.o.kernel holds NaN"),
        (lambda t: spoil(t, "o_proj", lambda x: x.to(torch.int8)), "not quantised"),
        (lambda t: t | {"lm_head.weight": torch.ones(160, 20)}, "is not the embedding table"),
    ],
)
def test_what_is_not_known_is_refused_by_name(released, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        here("import", rewritten(released[0], tmp_path / "source", change), "--out", tmp_path / "in")
    assert [entry.name for entry in tmp_path.iterdir()] == ["source"]


def test_other_models_and_missing_shards_are_refused(released, tmp_path):
    source = shutil.copytree(released[0], tmp_path / "source")
    (shard := max(source.glob("model-*.safetensors"))).unlink()
    with pytest.raises(UserError, match=f"{shard.name} is missing"):
        here("import", source, "--out", tmp_path / "in")
    shutil.copy(released[0] / shard.name, shard)
    (source / "config.json").write_text((source / "config.json").read_text().replace('"gemma"', '"gemma2"'))
    with pytest.raises(UserError, match="model_type is 'gemma2'"):
        here("import", source, "--out", tmp_path / "in")


def test_a_gated_model_says_how_to_get_access(tmp_path, local_server):
    address = local_server(lambda _: (401, {"X-Error-Code": "GatedRepo"}, b""))
    env = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    error = egolap("pretrain", "paper", "--out", tmp_path / "run", env=env, status=2).stderr
    assert "accept its terms at https://huggingface.co/google/paligemma-3b-pt-224, then run `hf auth login`" in error
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_pretraining_starts_from_paligemma_and_adapters_export_merged(released, sft, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "job.toml").write_text("precision = 'float32'\nvalidation.every = 0\nsteps = 1\n")
    common = [tmp_path / "job.toml", "--data", sft / "data"]
    small = ["batch_size=2", "model.expert.width=8", "model.expert.mlp_width=8", "optimizer.learning_rate=1e-4"]
    here("pretrain", *common, *small, f"base={released[0]}", "--out", tmp_path / "sft")
    moved = load(tmp_path / "sft")[1]["trunk.0.q.kernel"].T - released[1].get_parameter(
        plain.their_name("trunk.0.q.kernel")
    ).numpy(force=True)
    assert 0 < np.abs(moved).max() < 1e-6
    with pytest.raises(UserError, match="has not learnt language actions"):
        here("grpo", *common, "--init", tmp_path / "sft/start", "--out", tmp_path / "no")

    rl = ["lora.rank=2", "fleet.actors=0", "observations=1", "optimizer.learning_rate=0.1", "sampling.group_size=4"]
    rl += ["sampling.max_tokens=3", "sampling.ignore_eos=true", "rewards.replace=true"]
    rl += ["rewards.function=egolap.bench.workloads:arbitrary_cost"]
    here("grpo", *common, *rl, "--init", tmp_path / "sft", "--out", tmp_path / "rl")
    assert here("export", tmp_path / "rl", "--out", tmp_path / "out")["left_out"] == ["expert"]
    metadata, start = load(tmp_path / "sft")
    adapters = store.load(manifest.find(tmp_path / "rl").folder / manifest.STATE, ("adapters.",))
    apart = start | {name.removeprefix("adapters."): value for name, value in adapters.items()}
    network = hf.PaliGemmaForConditionalGeneration.from_pretrained(tmp_path / "out")
    found = plain.logprobs(network, pictures(MODEL), PROMPT, MARKER, TEXT).detach().numpy()
    np.testing.assert_allclose(found, logprobs(metadata.model, apart, pictures(MODEL), PROMPT, MARKER, TEXT), atol=1e-4)
    assert np.abs(found - logprobs(metadata.model, start, pictures(MODEL), PROMPT, MARKER, TEXT)).max() > 0.01


@pytest.fixture(scope="module")
def lap(tmp_path_factory):
    """openpi's checkpoint as LAP's, with a SentencePiece model that is trained like Gemma's."""
    folder, written = tmp_path_factory.mktemp("lap"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((TESTS.parent / "docs/method.md").read_text().splitlines()), model_writer=written,
        vocab_size=400, model_type="bpe", byte_fallback=True, split_digits=True, add_dummy_prefix=False, minloglevel=2,
        remove_extra_whitespaces=False, normalization_rule_name="identity", character_coverage=0.99, pad_id=0, eos_id=1,
        bos_id=2, unk_id=3, pad_piece="<pad>", eos_piece="<eos>", bos_piece="<bos>",
    )  # fmt: skip
    (folder / "words.model").write_bytes(written.getvalue())
    here("import", OPENPI, "--like", "LAP-3B", "--tokenizer", folder / "words.model", "--out", folder / "in")
    return folder / "in"


def test_an_openpi_checkpoint_computes_what_openpi_does(lap):
    (metadata, tensors), expected = load(lap), np.load(OPENPI / "expected.npz")
    pixels, ids = expected["pixels"].repeat(8, 1).repeat(8, 2), expected["ids"].tolist()
    prefix = jax.jit(functools.partial(encode, metadata.model))(tensors, batch_of(pixels, ids[:9]))
    actions = jax.jit(functools.partial(expert.integrate, metadata.model))(tensors, prefix, expected["noise"][None])
    np.testing.assert_allclose(actions[0], expected["actions"], atol=1e-3)
    codec = Tokenizer(metadata.tokenizer, metadata.conventions)
    found = logprobs(metadata.model, tensors, pixels, ids[:9], codec.marker("action"), ids[9:])
    np.testing.assert_allclose(found, expected["logprobs"], atol=1e-4)

    theirs = sentencepiece.SentencePieceProcessor(str(lap.parent / "words.model"))
    prompt, action = "Task: pick up 杯, State: 0 17 255; Answer: ", "move down 12 cm, close gripper"
    assert codec.prompt(prompt) == theirs.encode(prompt, add_bos=True)
    assert codec.target(action, "unused")[0] == [REPEAT_LAST_PROMPT_TOKEN, *theirs.encode(action, add_eos=True)]
    assert metadata.conventions.rotation_step_deg == 10
    np.testing.assert_allclose(metadata.embodiments["one-arm"].statistics.actions.low, -0.1 * np.arange(1, 8))


def test_sampling_with_no_marker_matches_transformers():
    tensors, uniforms = plain.random_weights(3), np.random.default_rng(0).random((1, 2, 4), np.float32)
    sample = jax.jit(functools.partial(generate, MODEL, [REPEAT_LAST_PROMPT_TOKEN], ignore_eos=True))
    drawn = sample(tensors, batch_of(pictures(MODEL), PROMPT), uniforms)[-1]
    for tokens, found in zip(drawn.tokens[0], drawn.logprobs[0], strict=True):
        expected = plain.logprobs(plain.network(tensors), pictures(MODEL), PROMPT, [], tokens)
        np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


@pytest.mark.slow
def test_the_openpi_layout_round_trips_and_lap_trains_on(lap, tmp_path):
    here("export", lap, "--format", "openpi", "--out", tmp_path / "out")
    here("import", tmp_path / "out", "--out", tmp_path / "again")
    first, second = manifest.find(lap), manifest.find(tmp_path / "again")
    assert (first.weights_digest, first.metadata) == (second.weights_digest, second.metadata)
    with pytest.raises(UserError, match="pass --like"):
        here("import", OPENPI, "--out", tmp_path / "no")

    here(*write_recording(tmp_path / "recording"), "--out", tmp_path / "set")
    (tmp_path / "job.toml").write_text("precision = 'float32'\nsteps = 1\nvalidation.every = 0\n")
    here(
        "pretrain",
        tmp_path / "job.toml",
        "batch_size=2",
        "--init",
        lap,
        "--data",
        tmp_path / "set",
        "--out",
        tmp_path / "sft",
    )
    assert rows(tmp_path / "sft")[0]["flow_loss"] > 0
    metadata = manifest.find(tmp_path / "sft").metadata
    processor = metadata.processor(Mixture(tmp_path / "set"))
    window, limits = Dataset(tmp_path / "set").train[0], metadata.embodiments["one-arm"].statistics.actions
    np.testing.assert_allclose(limits.restore(processor.actions(window))[:, 2], -np.arange(1, 17) / 160, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("like", ["LAP-3B", "pi05_droid", "pi05_libero", "trained"])
def test_openpi_serves_an_export_as_we_do(lap, peer, like, tmp_path):
    python, words = peer("openpi"), lap.parent / "words.model"
    if like == "trained":
        here(*write_recording(tmp_path / "recording"), "--out", tmp_path / "set")
        (tmp_path / "job.toml").write_text("precision = 'float32'\nsteps = 1\nbatch_size = 2\nvalidation.every = 0\n")
        here("pretrain", tmp_path / "job.toml", "--init", lap, "--data", tmp_path / "set", "--out", tmp_path / "in")
    else:
        here("import", OPENPI, "--like", like, "--tokenizer", words, "--out", tmp_path / "in")
    # openpi rounds the weights to bfloat16 as it loads them.
    VLA.from_checkpoint(tmp_path / "in", "bfloat16").save(tmp_path / "rounded")
    here("export", tmp_path / "rounded", "--format", "openpi", "--out", tmp_path / "out")

    limits = {"top_speed": 1e9, "top_turn_rate": 1e9} if like == "trained" else {}  # which openpi does not have
    policy = Policy(tmp_path / "rounded", **limits)
    (robot,), model = policy.robots.values(), policy.metadata.model
    state = robot.statistics.state.restore(np.linspace(-1.1, 0.9, robot.state_size))
    if robot.native:
        state[3:9] = 1, 0, 0, 0, 1, 0
    cameras = {robot.cameras[-1]: pictures(model)[0]}
    expected = policy.infer("pick up_the cup.", cameras, state, seed=3)
    noise = np.random.default_rng(3).standard_normal(model.expert.chunk, np.float32)
    np.savez(tmp_path / "inputs.npz", prompt="pick up_the cup.", state=state, noise=noise, **cameras)
    arguments = OPENPI / "load.py", tmp_path / "out", tmp_path / "inputs.npz", tmp_path / "actions.npy"
    subprocess.run([python, *arguments], check=True)
    found = np.load(tmp_path / "actions.npy")
    if robot.native:
        found[:, 6] = found[:, 6].clip(0, 1)  # as our limits do
    print("largest error", np.abs(found - expected).max())
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.long
def test_real_siglip_weights_on_a_real_frame(recordings):
    import av

    folder = hub.fetch("google/siglip-base-patch16-224", "model", ["*.json", "*.safetensors"])
    config = VisionConfig(patch_size=16, layers=12, width=768, mlp_width=3072, heads=12)
    stored = {PALIGEMMA.respell(key): value.numpy() for key, value in tensors_in(folder).items()}
    tensors = {"vision.projector.kernel": np.eye(768, dtype=np.float32)}
    for name in weights.part(ModelConfig(vision=config), "vision"):
        if "projector" not in name:
            tensors[name] = to_ours(name, stored[PALIGEMMA.their_name(name)])
    with av.open(next(recordings.glob("droid_lerobot_v30/videos/**/*.mp4"))) as video:
        frame = images.letterbox(next(video.decode(video=0)).to_ndarray(format="rgb24"), 224)
    found = jax.jit(functools.partial(vision.encode_images, config))(tensors, frame[None, None].astype(np.float32))
    pixels = torch.tensor(frame / 127.5 - 1, dtype=torch.float32).permute(2, 0, 1)[None]
    expected = hf.SiglipVisionModel.from_pretrained(folder)(pixels).last_hidden_state.detach().numpy()
    print("largest error", np.abs(found - expected).max())
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


def heap_of(*command):
    """The most memory that a command held, in GiB, apart from mapped files."""
    job, peak = launch(*command), 0
    while job.poll() is None:
        try:
            memory = psutil.Process(job.pid).memory_info()
            peak = max(peak, memory.rss - memory.shared)
            psutil.Process(job.pid).wait(0.05)
        except psutil.Error:
            continue
    finish(job)
    return peak / 2**30


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counters")
def test_paligemma_at_full_size(tmp_path):
    """Needs 20 GiB of memory and 35 GiB of disk."""
    config = plain.configuration(ModelConfig())
    config.text_config.vocab_size = config.vocab_size = 257_216
    network = hf.PaliGemmaForConditionalGeneration(config).eval()
    with torch.no_grad():
        for tensor in network.parameters():
            tensor += 0.1 * torch.randn(len(tensor)) if tensor.ndim == 1 else 0
        pixels = pictures(ModelConfig(), 1)
        logits = plain.forward(network, pixels, PROMPT, MARKER + TEXT, logits_to_keep=5).logits[0, :-1, :257_152]
    network.save_pretrained(tmp_path / "source", max_shard_size="2GB")
    write_tokenizer(tmp_path / "source")
    del network, tensor
    heaps = [
        heap_of("import", tmp_path / "source", "--out", tmp_path / "in"),
        heap_of("export", tmp_path / "in", "--out", tmp_path / "out"),
    ]
    places = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    for file in (tmp_path / "source").glob("*.safetensors"):
        for key, value in safetensors.torch.load_file(file).items():
            with safetensors.safe_open(tmp_path / "out" / places.pop(PALIGEMMA.respell(key)), "pt") as shard:
                assert torch.equal(shard.get_tensor(PALIGEMMA.respell(key)), value)
    assert not places
    shutil.rmtree(tmp_path / "out")
    shutil.rmtree(tmp_path / "source")
    metadata, tensors = load(tmp_path / "in", place=lambda _: jax.sharding.SingleDeviceSharding(jax.devices()[0]))
    shutil.rmtree(tmp_path / "in")
    assert weights.count(weights.part(metadata.model, "vision", "trunk")) == 2_923_335_408
    error = np.abs(
        logprobs(metadata.model, tensors, pixels, PROMPT, MARKER, TEXT) - logits.log_softmax(-1)[range(4), TEXT].numpy()
    )
    print("GiB to import and export", heaps, "largest error", error.max())
    assert error.max() < 1e-4 and max(heaps) < 8
