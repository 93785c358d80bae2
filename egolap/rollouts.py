"""The records that the roles exchange. `wire` turns them into bytes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped


@dataclass(frozen=True, kw_only=True)
class Observation:
    images: list[bytes]  # JPEG, one for each live camera
    prompt: list[int]


@dataclass(frozen=True, kw_only=True)
class RolloutRequest:
    """One unit for a sampler. Its result is a function of this record and the weights, whoever computes it."""

    step: int
    indices: list[int]  # of the observations within the step; with the step, they seed the draws
    observations: list[Observation]
    prompt_room: int = 1  # prompts are padded to this, so that a job has one shape
    recurs: bool = False  # whether the job will come to these observations again


@dataclass(frozen=True, kw_only=True)
class Probe(RolloutRequest):
    """Held-out observations. Slot 0 of each group is decoded greedily, and `samples` more are drawn."""

    samples: int
    actions: Float[np.ndarray, "B steps size"]  # normalised, for the flow loss


@dataclass(frozen=True, kw_only=True)
class Completions:
    """One observation's completions. Ids are zero after `lengths`, which count the EOS."""

    tokens: Int[np.ndarray, "G T"]
    lengths: Int[np.ndarray, " G"]
    finished: Bool[np.ndarray, " G"]


@dataclass(frozen=True, kw_only=True)
class Group:
    """What the learner needs of one observation, apart from the advantages."""

    samples: Completions
    features: Shaped[np.ndarray, "I D"]  # from the frozen vision encoder, so the learner never sees pixels
    prompt: list[int]
    sampler_logprobs: Float[np.ndarray, "G T"]
    reference_logprobs: Float[np.ndarray, "G T"]
    encoded: Any = None  # within one process, the sampler's prefix of the pass that this group begins


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    samples: Completions
    flow_loss: float


@dataclass(frozen=True, kw_only=True)
class Target:
    action: str
    grippers: list[bool | None]  # whether each is open now, which is what `maintain` means


@dataclass(frozen=True, kw_only=True)
class Scores:
    """One group's rewards. The motions and Eq. 8 terms of an invalid completion are NaN."""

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
class Batch:
    """One step for the learner."""

    groups: list[Group]
    advantages: Float[np.ndarray, "B G"]
    prompt_room: int = 1


@dataclass(frozen=True, kw_only=True)
class WeightUpdate:
    """The trained tensors after `version` updates: whole, or packed against those of version `base`."""

    version: int
    digest: str | None  # None within one process, where the tensors stay on their devices
    base: int | None
    tensors: dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Peer:
    """A learner process's place among its peers."""

    rank: int = 0
    coordinator: str = ""
