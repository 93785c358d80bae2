"""Best-of-N fine-tuning: sample a group of completions, and imitate the one with the highest reward.

python examples/best_of_n.py CONFIG INIT OUT [KEY=VALUE ...]
"""

import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import egolap
from egolap.algorithms.language import LanguageAlgorithm
from egolap.config.optimizer import GrpoOptimizerConfig
from egolap.data.padding import pad
from egolap.learner.objective import Objective
from egolap.model import tree, trunk, weights
from egolap.rollouts import Group
from egolap.training.state import ParameterGroup


class BestOfNConfig(egolap.GrpoConfig):
    COMMAND = "best-of-n"  # it reads a file's [grpo] table, and then its [best-of-n]


class ImitateBest(Objective):
    """The learner's side: the mean negative log-likelihood of each group's best completion."""

    def __init__(self, settings: tuple[GrpoOptimizerConfig, list[int], int], metadata, mesh):
        self.optimizer, self.marker, self.prompt_length = settings
        self.model, self.mesh = metadata.model, mesh
        self.loss_and_gradient = mesh.jit(jax.value_and_grad(self.loss))

    def parameter_groups(self):
        return {"trunk": ParameterGroup.adamw(weights.part(self.model, "trunk"), self.optimizer)}

    def loss(self, trainable, inputs, packed, lengths):
        prefix = trunk.encode_prefix(self.model.trunk, trainable, inputs)
        logprobs = tree.score_chunk(self.model.trunk, trainable, prefix, packed.chunk(jnp.int32(0)), packed.tokens, 1.0)
        return -jnp.mean(logprobs.sum(-1) / lengths)

    def gradients(self, step: int, batch: list[tuple[Group, int]], weights) -> Iterator:
        own = [batch[row] for row in self.mesh.local_rows(len(batch))]
        features = pad([group.features for group, _ in own], max(len(group.features) for group, _ in batch))
        prompts = pad([group.prompt for group, _ in own], self.prompt_length)
        inputs = trunk.PrefixInputs(features.values, prompts.values, np.hstack([features.mask, prompts.mask]))
        tokens = np.stack([group.completions.tokens[[best]] for group, best in own])
        lengths = np.stack([group.completions.lengths[[best]] for group, best in own])
        packed = tree.pack(self.marker, tokens, lengths, chunk_tokens=1)  # one completion is one chunk
        loss, gradients = self.loss_and_gradient(weights.trainable, *self.mesh.shard_batch((inputs, packed, lengths)))
        yield gradients, {"loss": float(loss)}


class BestOfN(LanguageAlgorithm):
    """The driver's side. Sampling, rewards, records and validation are inherited."""

    PROGRESS = ("reward", "loss")

    def objective(self):
        marker = self.run.metadata.processor().tokenizer.marker(self.config.sampling.mode)
        return ImitateBest, (self.config.optimizer, marker, self.prompt_length)

    def batch(self, groups, scores):
        return [(group, int(each.rewards.argmax())) for group, each in zip(groups, scores, strict=True)]


if __name__ == "__main__":
    source, init, out, *overrides = sys.argv[1:]
    print(egolap.train_rl(BestOfN, egolap.load_config(BestOfNConfig, source, overrides), out, init))
