"""The records of language rollouts that the roles exchange. `wire` turns them into bytes."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped


@dataclass(frozen=True, kw_only=True)
class Completions:
    """One observation's completions. Ids are zero after `lengths`, which count the EOS."""

    tokens: Int[np.ndarray, "G T"]
    lengths: Int[np.ndarray, " G"]
    finished: Bool[np.ndarray, " G"]


@dataclass(frozen=True, kw_only=True)
class Group:
    """What the learner needs of one observation and its completions, apart from their advantages."""

    completions: Completions
    features: Shaped[np.ndarray, "I D"]  # from the actor's vision encoder, so the RL loss needs no pixels
    prompt: list[int]
    sampler_logprobs: Float[np.ndarray, "G T"]
    reference_logprobs: Float[np.ndarray, "G T"]


@dataclass(frozen=True, kw_only=True)
class Target:
    """The demonstrated language action, which completions are scored against."""

    action: str
    grippers: list[bool | None]  # whether each is open now, which is what `maintain` means


@dataclass(frozen=True, kw_only=True)
class Scores:
    """One group's rewards. The motions and cost terms of an invalid completion are NaN."""

    texts: list[str]
    invalid: list[str | None]  # the reason, or None
    motions: Float[np.ndarray, "G A 7"]
    terms: Float[np.ndarray, "G A 3"]  # translation, rotation, gripper
    custom: Float[np.ndarray, " G"]
    rewards: Float[np.ndarray, " G"]
    advantages: Float[np.ndarray, " G"]

    @property
    def valid(self) -> Bool[np.ndarray, " G"]:
        return np.array([reason is None for reason in self.invalid])


@dataclass(frozen=True, kw_only=True)
class GroupBatch:
    """One step's groups, for the learner."""

    groups: list[Group]
    advantages: Float[np.ndarray, "B G"]


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    """What a model makes of one held-out observation."""

    completions: Completions | None  # the greedy one first; None for a model without language actions
    chunk: Float[np.ndarray, "steps size"] | None  # normalised, as it would be served; None without a trained expert
    flow_loss: float
