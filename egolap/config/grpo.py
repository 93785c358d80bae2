"""Settings of GRPO's parts: sampling, the reward, the loss and the update."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from egolap.config.base import Settings


class SamplingConfig(Settings):
    mode: Literal["action", "reasoning"] = "action"
    """Whether completions begin with a rationale."""
    backend: Literal["jax", "vllm"] = "jax"
    cache_gib: PositiveFloat = 8
    """The size of vLLM's key-value cache."""
    group_size: Annotated[int, Field(ge=2, le=4096)] = 64
    temperature: PositiveFloat = 1.0
    max_tokens: Annotated[int, Field(ge=1, le=4096)] = 128
    """Room for the action. A completion without EOS by the limit is invalid."""
    reasoning_tokens: Annotated[int, Field(ge=1, le=4096)] = 128
    """Further room in reasoning mode."""
    grammar: bool = False
    """Sample only tokens that the grammar allows, so that every completion is valid. Log-probs are renormalised."""
    ignore_eos: bool = False
    """Always draw to the limit. For benchmarks: no such completion is valid."""
    batch: PositiveInt = 1
    """The rollout batch: observations for each sampler device in one request."""
    merge: bool = True
    """Compute once what completions share, and nothing past their ends. False is for benchmarks."""
    reuse_gib: NonNegativeFloat = 1
    """Memory on each actor for image features and reference prefixes that a later epoch will need."""

    @property
    def limit(self) -> int:
        return self.max_tokens + (self.reasoning_tokens if self.mode == "reasoning" else 0)


class RewardConfig(Settings):
    translation_cm: PositiveFloat = 2.0
    """The translation error that costs one unit."""
    rotation_deg: PositiveFloat = 10.0
    """The rotation error that costs one unit."""
    gripper: NonNegativeFloat = 1.0
    """The cost of a wrong gripper command."""
    function: Annotated[str, Field(pattern=r"^([\w.]+:\w+)?$")] = ""
    """Your own cost, as `module:function`."""
    replace: bool = False
    """Use `function` in place of the usual cost and its validity rule, not in addition."""
    seconds: PositiveFloat = 120
    """Deadline for scoring one step."""

    @model_validator(mode="after")
    def _has_function(self) -> Self:
        if self.replace and not self.function:
            raise ValueError("replace needs a function")
        return self


class LossConfig(Settings):
    clip: PositiveFloat = 0.2
    """ε, the clip range of the token ratio."""
    kl_weight: NonNegativeFloat = 0.02
    """β, the weight of k3 against the starting checkpoint."""
    mismatch_cap: NonNegativeFloat = 0
    """If positive, the cap of truncated importance sampling, which corrects for a sampler that differs."""
    mismatch_limit: PositiveFloat = 0.5
    """The largest mean gap between sampler and learner log-probs, at equal weights. A larger one stops the job."""


class UpdateConfig(Settings):
    minibatches: PositiveInt = 1
    """Optimiser steps into which one batch of groups is split."""
    passes: PositiveInt = 1
    """PPO epochs: times that each batch is trained on."""
    batch: PositiveInt = 1
    """The microbatch size: observations for each learner device at a time. The reference takes no more."""
    chunk_tokens: PositiveInt = 384
    """Completion tokens of one observation that are scored at a time. Bounds the memory of logits and activations."""


class LoraConfig(Settings):
    rank: NonNegativeInt = 0
    """If positive, train low-rank adapters on the trunk's matrices in place of the trunk."""
