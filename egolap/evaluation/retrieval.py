"""Cross-embodiment retrieval (§4.4): does a robot's moment lie nearest to a person doing the same thing?"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from egolap import files
from egolap.checkpoints import manifest
from egolap.data import contract, padding
from egolap.data.dataset import Sample
from egolap.data.mixture import ConcatenatedSplit, Mixture
from egolap.data.observation import ObservationBatch
from egolap.errors import UserError
from egolap.evaluation import heldout
from egolap.evaluation.served import Measures
from egolap.vla import VLA

DIRECTIONS = ("robot_to_human", "human_to_robot")
OBSERVATIONS, MAX_OBSERVATIONS = 1024, 8192  # of each side: robot and human


def pool(vla: VLA, batch: ObservationBatch) -> Float[Array, "B D"]:
    """Average the trunk's last layer over images and prompt."""
    states, mask = vla.features(batch)
    return jnp.mean(states, axis=1, where=mask[..., None])


def first_ranks(
    queries: Float[np.ndarray, "Q D"], gallery: Float[np.ndarray, "G D"], same: Bool[np.ndarray, "Q G"]
) -> np.ndarray:
    """Rank each query's nearest match by cosine similarity, after centring each side. A tie counts against it."""
    centred = (side - side.mean(0) for side in (queries.astype(float), gallery.astype(float)))
    ours, theirs = (side / np.linalg.norm(side, axis=1, keepdims=True).clip(1e-12) for side in centred)
    similarity = ours @ theirs.T
    nearest = similarity.max(1, where=same, initial=-np.inf, keepdims=True)
    return 1 + ((similarity >= nearest) & ~same).sum(1)


def skill(sample: Sample) -> str:
    """Name a sample's skill by its verb: the first word of its subtask, or else of its instruction."""
    return next(iter(re.findall(r"\w+", (sample.subtask or sample.instruction).casefold())), "")


def measure(checkpoint: manifest.Checkpoint, dataset: Mixture, observations: int) -> Measures:
    """Rank each query's nearest match on the other side. The robots' queries come first."""
    sides = queries(dataset, observations)
    features = np.split(_features(checkpoint, dataset, [*sides[0], *sides[1]]), [len(sides[0])])
    robots, people = (np.array(list(map(skill, side))) for side in sides)
    same = robots[:, None] == people
    return {
        "rank": np.concatenate(
            [first_ranks(features[0], features[1], same), first_ranks(features[1], features[0], same.T)]
        ),
        "chance": np.concatenate([same.mean(1), same.mean(0)]),
        "direction": np.repeat([0, 1], same.shape),
        "episode": heldout.episodes_of(dataset, [*sides[0], *sides[1]]),
    }


def by_direction(measures: Measures) -> dict[str, Measures]:
    """Turn ranks into recall at 1 and reciprocal rank, for each of the two directions."""
    rank = measures["rank"]
    values = {
        "r1": (rank == 1).astype(float),
        "mrr": 1 / rank,
        "chance_r1": measures["chance"],
        "episode": measures["episode"],
    }
    return {
        name: {key: each[measures["direction"] == index] for key, each in values.items()}
        for index, name in enumerate(DIRECTIONS)
    }


def retrieve(
    run: files.PathLike, data: files.PathLike | None = None, observations: int = OBSERVATIONS
) -> dict[str, Any]:
    """Measure how well a checkpoint's features of robots and of people find each other."""
    checkpoint = manifest.find(run)
    found = by_direction(measure(checkpoint, heldout.data_of(checkpoint, data), observations))
    return {
        name: {key: float(each[key].mean()) for key in ("r1", "mrr", "chance_r1")} | {"queries": len(each["r1"])}
        for name, each in found.items()
    }


def queries(dataset: Mixture, observations: int) -> list[list[Sample]]:
    """Choose held-out robot samples and human samples, of the skills that both show."""
    if observations > MAX_OBSERVATIONS:
        raise UserError(f"retrieval takes at most {MAX_OBSERVATIONS} observations; ask for fewer")
    sides = []
    for human in (False, True):
        splits = [each.heldout for each in dataset.sets.values() if each.human == human and len(each.heldout)]
        if not splits:
            raise UserError(f"{dataset.location} lacks held-out robots or people; pass --data a mixture of both")
        joined = ConcatenatedSplit(splits, [1.0] * len(splits))
        sides.append([joined[position] for position in joined.evenly_spaced(observations)])
    shared = set(map(skill, sides[0])) & set(map(skill, sides[1]))
    if len(shared) < 2:
        raise UserError(
            f"the robots and people of {dataset.location} share under two skills, by the first word of their "
            "subtasks or instructions; use sets that have more in common"
        )
    return [[sample for sample in side if skill(sample) in shared] for side in sides]


def _features(checkpoint: manifest.Checkpoint, dataset: Mixture, samples: Sequence[Sample]) -> Float[np.ndarray, "N D"]:
    """Embed samples without their instructions, which name the skill. An unknown robot has its dataset's statistics."""
    robots = contract.adapt(checkpoint.metadata.embodiments, dataset)
    processor = checkpoint.metadata.model_copy(update={"embodiments": robots}).processor(dataset)
    pooled = VLA.from_checkpoint(checkpoint).jit(pool)
    observations = [replace(sample.observation, instruction="") for sample in samples]
    length = max(len(processor.prompt(each)) for each in observations)
    features = []
    for part in padding.batches(observations, heldout.BATCH):
        batch = processor.batch(padding.repeat_last(part, heldout.BATCH), dataset.cameras, length)
        features.append(pooled(batch)[: len(part)])
    return np.concatenate(features)
