"""The benchmark workloads: a random checkpoint, and a set of random observations of an exact size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Float

from egolap import files
from egolap.bench import timing
from egolap.checkpoints.manifest import ModelMetadata
from egolap.config.jobs import GrpoConfig
from egolap.config.model import AdaptConfig, Conventions, ExpertConfig, ModelConfig, TrunkConfig, VisionConfig
from egolap.data import contract
from egolap.data.episode import CAMERAS, Episode
from egolap.data.mixture import Mixture
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.language import prompt, tokens
from egolap.model import weights
from egolap.rewards.scoring import ParsedGroup

PROMPT_TOKENS = 62
COMPLETION_TOKENS = 48
RATIONALE_TOKENS = 12  # with which the longest pre-training target is about as long
REWARDS = {"function": f"{__name__}:arbitrary_cost", "replace": True}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model size, and the GRPO settings with which it is timed."""

    model: ModelConfig
    base: str = ""  # a released model, whose encoder, trunk and tokenizer replace random ones
    observations: int = 4
    precision: str = "float32"
    cameras: int = 3
    sampling: dict[str, Any] = field(default_factory=dict)
    update: dict[str, Any] = field(default_factory=dict)


SMALL = ModelConfig(
    vision=VisionConfig(layers=4, width=160, mlp_width=640, heads=4),
    trunk=TrunkConfig(layers=4, width=256, mlp_width=2048, head_size=32, vocabulary=8192),
    expert=ExpertConfig(width=128, mlp_width=512),
)
WORKLOADS = {
    "bench-small": Workload(model=SMALL),
    "bench-paper": Workload(
        model=ModelConfig(), observations=32, precision="bfloat16", sampling={"batch": 8}, update={"chunk_tokens": 1536}
    ),
    "two-layers": Workload(
        model=ModelConfig(
            vision=VisionConfig(layers=2),
            trunk=TrunkConfig(layers=2, vocabulary=65_536),
            expert=ExpertConfig(width=128, mlp_width=512),
        ),
        precision="bfloat16",
        update={"chunk_tokens": 1536},
    ),
    "bench-smolvlm": Workload(
        model=SMALL.model_copy(update={"vision": VisionConfig(image_size=256, patch_size=16)}),
        base="HuggingFaceTB/SmolVLM-256M-Instruct",
        observations=1,
        cameras=1,
    ),
    "group-8": Workload(model=SMALL, observations=16, sampling={"group_size": 8}),
    "group-256": Workload(model=SMALL, observations=1, sampling={"group_size": 256}),
    "one-camera": Workload(model=SMALL, cameras=1),
    "reasoning": Workload(model=SMALL, observations=2, sampling={"mode": "reasoning", "reasoning_tokens": 200}),
    "ragged": Workload(model=SMALL, sampling={"ignore_eos": False, "max_tokens": 2 * COMPLETION_TOKENS}),
}
SAMPLED_TOGETHER = 256  # rows; fewer make a slow matmul


def configure(workload: Workload, steps: int, overrides: Iterable[str]) -> GrpoConfig:
    """Returns a workload's GRPO config. Unless it is given, the rollout batch is sized for an efficient matmul."""
    settings: dict[str, Any] = {
        "steps": steps,
        "observations": workload.observations,
        "precision": workload.precision,
        "rewards": REWARDS,
        "fleet": {"actors": 0},
        "update": workload.update,
        "validation": {"every": 0},
        "sampling": {"max_tokens": COMPLETION_TOKENS, "ignore_eos": True} | workload.sampling,
    }
    overrides = list(overrides)
    config = timing.options(GrpoConfig, overrides, **settings)
    batch = min(SAMPLED_TOGETHER // config.sampling.group_size, config.observations // max(1, config.fleet.actors))
    settings["sampling"].setdefault("batch", max(1, batch))
    return timing.options(GrpoConfig, overrides, **settings)


def arbitrary_cost(group: ParsedGroup) -> Float[np.ndarray, " G"]:
    """Gives completions different rewards, although random weights never produce a valid action."""
    return np.array([sum(text.encode()) % 97 for text in group.texts], float)


def make_set(workload: Workload, samples: int, folder: Path) -> Mixture:
    """Writes a dataset of one random episode, whose prompts have `PROMPT_TOKENS` tokens, unless there is a base."""
    rng = np.random.default_rng(0)
    count = max(2, samples)
    template = len(prompt.write_prompt("", "base", np.zeros(20)).split())  # the lone comma stands for BOS
    words = 1 if workload.base else PROMPT_TOKENS - template
    size = workload.model.vision.image_size
    episode = Episode(
        index=1,
        fps=10,
        positions_m=rng.normal(0, 0.01, (count, 2, 3)).cumsum(0),
        rotations=np.tile(np.eye(3), (count, 2, 1, 1)),
        grippers=rng.random((count, 2)),
        images={name: rng.integers(0, 256, (count, size, size, 3), np.uint8) for name in CAMERAS[: workload.cameras]},
        instructions=[" ".join(map(str, rng.integers(0, 999, words))) for _ in range(count)],
        rationales=[" ".join(["7"] * RATIONALE_TOKENS)] * count,
    )
    return Mixture(write_set("random", [1], lambda _: episode, Layout(frame="base"), folder).folder)


def make_checkpoint(
    workload: Workload, data: Mixture, folder: Path, tokenizer: tokenizers.Tokenizer | None = None
) -> ModelMetadata:
    """Writes a checkpoint of random weights. The default tokenizer has a token for each word, mostly numbers."""
    from egolap.checkpoints import store  # the reward service imports this module, and must not wait for JAX

    if tokenizer is None:
        words = [*tokens.SPECIAL, "<unk>", *map(str, range(workload.model.trunk.vocabulary - 4))]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    robots = contract.adapt({}, data)
    metadata = ModelMetadata(
        model=workload.model, conventions=Conventions(), embodiments=robots, tokenizer=tokenizer.to_str()
    )
    with files.new_folder(folder) as new:
        store.write_streamed(files.path(new), _random_weights(workload), metadata)
    return metadata


def make_released_checkpoint(workload: Workload, data: Mixture, folder: Path) -> None:
    """Writes a checkpoint of the workload's base at its image size, with the robots of `data` and a random expert."""
    from egolap.checkpoints import manifest, store
    from egolap.conversion.convert import imported
    from egolap.pretrain.adaptation import AdaptedWeights

    base = manifest.Checkpoint.open(imported(workload.base))
    model = AdaptConfig(image_size=workload.model.vision.image_size).applied_to(base.metadata.model)
    model = model.model_copy(update={"expert": workload.model.expert})
    metadata = base.metadata.model_copy(update={"model": model, "embodiments": contract.adapt({}, data)})
    tensors = AdaptedWeights(base.folder, metadata, 0).read(weights.parameter_specs(model), "bfloat16")
    with files.new_folder(folder) as new:
        store.write_streamed(files.path(new), tensors.items(), metadata)


def _random_weights(workload: Workload) -> Iterator[tuple[str, np.ndarray]]:
    # Transformers' 0.02 gives nearly uniform samples, but a wider model with it would only repeat its last token.
    std = 0.02 * min(1, SMALL.trunk.width / workload.model.trunk.width)
    for seed, (name, tensor) in enumerate(weights.parameter_specs(workload.model).items()):
        embedding = name == "trunk.embedding"
        values = weights.initialise({name: tensor._replace(std=std) if embedding else tensor}, seed)[name]
        if embedding and not workload.sampling.get("ignore_eos", True):
            values[workload.model.trunk.eos] *= 19  # a few percent of tokens then end a completion
        yield name, values.astype(workload.precision)
