"""The benchmark workloads: a random checkpoint, and a set of random observations of an exact size."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
from jaxtyping import Float

from egolap import wire
from egolap.checkpoints import manifest
from egolap.checkpoints.manifest import Card
from egolap.config.jobs import CheckpointConfig
from egolap.config.model import Conventions, ExpertConfig, ModelConfig, TrunkConfig, VisionConfig
from egolap.data import embodiments
from egolap.data.episode import CAMERAS, Episode
from egolap.data.mixture import Mixture
from egolap.data.prepare import write_set
from egolap.data.spec import Layout
from egolap.language import prompt, tokens
from egolap.model import weights
from egolap.rewards.scoring import ParsedGroup

PROMPT_TOKENS = 62
COMPLETION_TOKENS = 48
REWARDS = {"function": f"{__name__}:arbitrary_cost", "replace": True}


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: ModelConfig
    observations: int
    precision: str
    cameras: int = 3


SMALL = ModelConfig(
    vision=VisionConfig(layers=4, width=160, mlp_width=640, heads=4),
    trunk=TrunkConfig(layers=4, width=256, mlp_width=2048, head_size=32, vocabulary=8192),
    expert=ExpertConfig(width=128, mlp_width=512),
)
WORKLOADS = {
    "bench-small": Workload(model=SMALL, observations=4, precision="float32"),
    "bench-paper": Workload(model=ModelConfig(), observations=32, precision="bfloat16"),
}


def arbitrary_cost(group: ParsedGroup) -> Float[np.ndarray, " G"]:
    """Random weights never speak the grammar. This gives their completions different rewards all the same."""
    return np.array([sum(text.encode()) % 97 for text in group.texts], float)


def mebibytes(max_rss: int) -> int:
    return max_rss >> (20 if sys.platform == "darwin" else 10)


def make_set(workload: Workload, windows: int, folder: Path) -> Mixture:
    rng = np.random.default_rng(0)
    count = max(2, windows)
    template = len(prompt.write_prompt("", "base", np.zeros(20)).split())  # the lone comma stands for BOS
    size = workload.model.vision.image_size
    episode = Episode(
        index=1,
        fps=10,
        positions_m=rng.normal(0, 0.01, (count, 2, 3)).cumsum(0),
        rotations=np.tile(np.eye(3), (count, 2, 1, 1)),
        grippers=rng.random((count, 2)),
        images={name: rng.integers(0, 256, (count, size, size, 3), np.uint8) for name in CAMERAS[: workload.cameras]},
        instructions=[" ".join(map(str, rng.integers(0, 999, PROMPT_TOKENS - template))) for _ in range(count)],
    )
    return Mixture(write_set("random", [1], lambda _: episode, Layout(frame="base"), folder).folder)


def make_checkpoint(workload: Workload, dataset: Mixture, folder: Path) -> Card:
    """With one token for each word, most of them numbers."""
    from egolap.checkpoints import store  # the reward service imports this module, and must not wait for JAX

    words = [*tokens.SPECIAL, "<unk>", *map(str, range(workload.model.trunk.vocabulary - 4))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    robots = embodiments.learnt(dataset, {})
    card = Card(model=workload.model, conventions=Conventions(), embodiments=robots, tokenizer=tokenizer.to_str())
    initial = weights.initialise(weights.layout(workload.model), 0)
    initial["trunk.embedding"] *= 0.02 / initial["trunk.embedding"].std()  # as transformers: nearly uniform samples
    saver = store.Saver(folder, CheckpointConfig(), card)
    saver.save(0, wire.digest(initial), initial, {})
    saver.wait()
    return manifest.find(folder).card
