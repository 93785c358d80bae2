"""The gradient of whole groups, with each prefix run forward once and backward once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from egolap.config.grpo import LossConfig
from egolap.config.model import TrunkConfig, VisionConfig
from egolap.data.padding import pad
from egolap.language.automaton import Automaton
from egolap.learner import loss
from egolap.model import tree, trunk, vision
from egolap.model.layers import KV, Weights
from egolap.rollouts import Group

Packer = Callable[[Int[np.ndarray, "B G T"], Int[np.ndarray, "B G"]], tree.Tree]  # from tokens and lengths


class Microbatch(NamedTuple):
    """The groups that go through the model together."""

    inputs: trunk.PrefixInputs
    tree: tree.Tree
    tokens: loss.TokenBatch


def assemble(
    groups: Sequence[Group],
    advantages: Float[np.ndarray, "B G"],
    group_weights: Float[np.ndarray, " B"],
    pack: Packer,
    encoder: VisionConfig,
    prompt_length: int = 1,
    image_tokens: int = 0,
) -> Microbatch:
    """Pack groups into the arrays of one microbatch.

    Args:
        groups: This host's rows of the microbatch.
        advantages: One for each completion.
        group_weights: Each group's part of the loss. A group with none only fills the shape, and its text is not run.
        pack: Arranges completions as a token tree.
        encoder: What made the groups' image features.
        prompt_length: Prompts are padded to at least this.
        image_tokens: Likewise for image features. All hosts must pad these alike, since the prompt comes after them.
    """
    image_tokens = max(image_tokens, *(len(group.features) for group in groups))
    features = pad([group.features for group in groups], image_tokens)
    prompts = pad([group.prompt for group in groups], prompt_length)
    mask = np.concatenate([features.mask, prompts.mask], axis=1)
    inputs = trunk.PrefixInputs(features.values, prompts.values, mask, vision.template(encoder, *features.mask.shape))

    ids = np.stack([group.completions.tokens for group in groups])
    lengths = np.stack([group.completions.lengths for group in groups])
    sampler_logprobs = np.stack([group.sampler_logprobs for group in groups])
    # The loss is a mean over each completion's tokens, then over completions, then over groups.
    group_size, limit = ids.shape[1:]
    is_token = np.arange(limit) < lengths[..., None]
    loss_weights = is_token * group_weights[:, None, None] / (group_size * lengths[..., None])
    tokens = loss.TokenBatch(
        loss_weights=loss_weights.astype(np.float32),
        advantages=np.broadcast_to(advantages[..., None], ids.shape).astype(np.float32),
        sampler_logprobs=sampler_logprobs,
        reference_logprobs=np.stack([group.reference_logprobs for group in groups]),
        old_logprobs=sampler_logprobs,
    )
    return Microbatch(inputs, pack(ids, lengths * (group_weights > 0)[:, None]), tokens)


def accumulate(
    model: TrunkConfig,
    config: LossConfig,
    temperature: float,
    remat: bool,
    total: Weights,
    trainable: Weights,
    frozen: Weights,
    batch: Microbatch,
    on_policy: Bool[Array, ""],
    encoded: trunk.PrefixVjp | None = None,
    automaton: Automaton | None = None,
) -> tuple[Weights, dict[str, Array]]:
    """Add the gradient of the microbatch's GRPO loss to `total`, in float32.

    Blocks of completion tokens are differentiated one after another against the prefix's keys and values. The
    cotangents of those add up, and go back through the prefix together. `encoded` is the prefix's forward pass, if
    that has been run already. `automaton` is the grammar that the completions were sampled and packed under, if any.
    """
    prefix, vjp = encoded or trunk.encode_for_gradient(model, remat, trainable, frozen, batch.inputs)

    def block_loss(trainable: Weights, layers: tuple[KV, ...], index: Array) -> tuple[Array, dict[str, Array]]:
        weights = frozen | trainable
        block, allowed = batch.tree.chunk(index), batch.tree.allowed(index, automaton)
        logprobs = tree.score_chunk(
            model, weights, prefix._replace(layers=layers), block, batch.tree.tokens, temperature, remat, allowed
        )
        in_block = block.nodes >= 0
        tokens = batch.tokens._replace(loss_weights=batch.tokens.loss_weights * in_block)
        return loss.grpo_loss(config, logprobs, tokens, on_policy)

    def add_block(index: Array, sums: tuple) -> tuple:
        gradients = jax.grad(block_loss, (0, 1), has_aux=True)(trainable, prefix.layers, index)
        return jax.tree.map(jnp.add, sums, gradients)

    no_cotangents = jax.tree.map(lambda x: jnp.zeros(x.shape), prefix.layers)
    no_statistics = dict.fromkeys(loss.STATISTICS, jnp.zeros(()))
    start = (total, no_cotangents), no_statistics
    (total, cotangents), statistics = jax.lax.fori_loop(0, batch.tree.used.max(), add_block, start)

    cotangents = jax.tree.map(lambda cotangent, x: cotangent.astype(x.dtype), cotangents, prefix.layers)
    (through_prefix,) = vjp(cotangents)
    return jax.tree.map(jnp.add, total, through_prefix), statistics
