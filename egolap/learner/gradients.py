"""The gradient of whole groups, with each prefix run forward once and backward once."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from egolap.config.jobs import GrpoConfig
from egolap.config.model import TrunkConfig
from egolap.data import loader
from egolap.learner import loss
from egolap.model import tree, trunk
from egolap.model.layers import KV, Weights
from egolap.rollouts import Group


class Pass(NamedTuple):
    """The groups that go through the model together."""

    inputs: trunk.PrefixInputs
    tree: tree.Tree
    tokens: loss.Tokens
    encoded: trunk.PrefixVjp | None = None  # if the sampler has done that already


def assemble(
    groups: Sequence[Group],
    advantages: Float[np.ndarray, "B G"],
    shares: Float[np.ndarray, " B"],
    marker: list[int],
    chunk_tokens: int,
    prompt_room: int = 1,
    merge: bool = True,
    image_tokens: int = 0,
) -> Pass:
    """Pack groups into the arrays of one pass.

    `shares` is each group's part of the loss. A group with none only fills the shape, and its text is not run.
    Image features are padded to at least `image_tokens`. All hosts must pad alike, since the prompt comes after them.
    """
    image_tokens = max(image_tokens, *(len(group.features) for group in groups))
    features, images = loader.pad([group.features for group in groups], image_tokens)
    prompt, live = loader.pad([group.prompt for group in groups], prompt_room)
    ids = np.stack([group.samples.tokens for group in groups])
    lengths = np.stack([group.samples.lengths for group in groups])
    sampler = np.stack([group.sampler_logprobs for group in groups])
    within = np.arange(ids.shape[-1]) < lengths[..., None]
    tokens = loss.Tokens(
        shares=(within * shares[:, None, None] / (ids.shape[1] * lengths[..., None])).astype(np.float32),
        advantages=np.broadcast_to(advantages[..., None], ids.shape).astype(np.float32),
        sampler=sampler,
        reference=np.stack([group.reference_logprobs for group in groups]),
        old=sampler,
    )
    inputs = trunk.PrefixInputs(features, prompt, np.concatenate([images, live], axis=1))
    return Pass(inputs, tree.pack(marker, ids, lengths * (shares > 0)[:, None], chunk_tokens, merge), tokens)


def accumulate(
    model: TrunkConfig, config: GrpoConfig, total: Weights, trained: Weights, frozen: Weights, batch: Pass, fresh: Array
) -> tuple[Weights, dict[str, Array]]:
    """Add the pass's gradient to `total`, in float32.

    Chunks of completions are differentiated one after another against the prefix's keys and values. The cotangents
    of those add up, and go back through the prefix together.
    """
    remat, temperature = config.learner.remat, config.sampling.temperature

    encoded, pull_back = batch.encoded or trunk.encode_for_gradient(model, remat, trained, frozen, batch.inputs)
    layers = encoded.layers

    def chunk_loss(trained: Weights, layers: tuple[KV, ...], chunk: tree.Chunk) -> tuple[Array, dict[str, Array]]:
        prefix = encoded._replace(layers=layers)
        logprobs = tree.score_chunk(model, frozen | trained, prefix, chunk, batch.tree.tokens, temperature, remat)
        tokens = batch.tokens._replace(shares=batch.tokens.shares * (chunk.nodes >= 0))
        return loss.grpo_loss(config.loss, logprobs, tokens, fresh)

    def add_chunk(index: Array, sums: tuple) -> tuple:
        gradients = jax.grad(chunk_loss, (0, 1), has_aux=True)(trained, layers, batch.tree.chunk(index))
        return jax.tree.map(jnp.add, sums, gradients)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), layers)
    start = (total, zeros), dict.fromkeys(loss.STATISTICS, jnp.zeros(()))
    (total, cotangents), statistics = jax.lax.fori_loop(0, batch.tree.used.max(), add_chunk, start)
    (through_prefix,) = pull_back(jax.tree.map(lambda c, x: c.astype(x.dtype), cotangents, layers))
    return jax.tree.map(jnp.add, total, through_prefix), statistics
