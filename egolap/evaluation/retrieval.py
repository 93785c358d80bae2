"""Cross-embodiment retrieval (§4.4): does a robot's moment lie nearest to a person doing the same thing?"""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from egolap import files
from egolap.checkpoints import manifest, store
from egolap.config.model import ModelConfig
from egolap.data import contract, loader
from egolap.data.dataset import Sample
from egolap.data.mixture import ConcatenatedSplit, Mixture
from egolap.errors import UserError
from egolap.evaluation import heldout
from egolap.evaluation.heldout import Measures
from egolap.model import trunk, vision
from egolap.model.layers import Weights

DIRECTIONS = ("robot_to_human", "human_to_robot")
OBSERVATIONS, MAX_OBSERVATIONS = 1024, 8192  # of each kind of body


def pool(model: ModelConfig, weights: Weights, views: loader.ObservationBatch) -> Float[Array, "B D"]:
    """The mean of the last layer over images and prompt."""
    states, prefix = trunk.run_prefix(model.trunk, weights, vision.observe(model.vision, weights, *views))
    return jnp.mean(states, axis=1, where=prefix.mask[..., None])


def first_ranks(
    queries: Float[np.ndarray, "Q D"], gallery: Float[np.ndarray, "G D"], same: Bool[np.ndarray, "Q G"]
) -> np.ndarray:
    """Where each query's nearest match comes by cosine, once each side has lost its mean. A tie counts against it."""
    centred = (side - side.mean(0) for side in (queries.astype(float), gallery.astype(float)))
    ours, theirs = (side / np.linalg.norm(side, axis=1, keepdims=True).clip(1e-12) for side in centred)
    similarity = ours @ theirs.T
    nearest = similarity.max(1, where=same, initial=-np.inf, keepdims=True)
    return 1 + ((similarity >= nearest) & ~same).sum(1)


def skill(window: Sample) -> str:
    """The verb: the first word of its subtask, or else of its instruction."""
    return next(iter(re.findall(r"\w+", (window.subtask or window.instruction).casefold())), "")


def measure(checkpoint: manifest.Checkpoint, dataset: Mixture, observations: int) -> Measures:
    """A row for each query, the robots' first."""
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
    rank = measures["rank"]
    values = {"r1": 1.0 * (rank == 1), "mrr": 1 / rank, "chance_r1": measures["chance"], "episode": measures["episode"]}
    return {
        name: {key: each[measures["direction"] == index] for key, each in values.items()}
        for index, name in enumerate(DIRECTIONS)
    }


def retrieve(
    run: files.PathLike, data: files.PathLike | None = None, observations: int = OBSERVATIONS
) -> dict[str, Any]:
    checkpoint = manifest.find(run)
    found = by_direction(measure(checkpoint, heldout.data_of(checkpoint, data), observations))
    return {name: heldout.summarise(each) | {"queries": len(each["r1"])} for name, each in found.items()}


def queries(dataset: Mixture, observations: int) -> list[list[Sample]]:
    """Held-out windows of robots, and of people, with the skills that both show."""
    if observations > MAX_OBSERVATIONS:
        raise UserError(f"retrieval takes at most {MAX_OBSERVATIONS} observations; ask for fewer")
    sides = []
    for human in (False, True):
        splits = [each.heldout for each in dataset.sets.values() if each.human == human and len(each.heldout)]
        if not splits:
            raise UserError(f"{dataset.location} lacks held-out robots or people; pass --data a mixture of both")
        joined = ConcatenatedSplit(splits, [1.0] * len(splits))
        sides.append([joined[position] for position in joined.evenly_spaced(observations)])
    if len(shared := set(map(skill, sides[0])) & set(map(skill, sides[1]))) < 2:
        raise UserError(
            f"the robots and people of {dataset.location} share under two skills, by the first word of their "
            "subtasks or instructions; use sets that have more in common"
        )
    return [[window for window in side if skill(window) in shared] for side in sides]


def _features(checkpoint: manifest.Checkpoint, dataset: Mixture, windows: Sequence[Sample]) -> Float[np.ndarray, "N D"]:
    """The instruction is withheld, since it names the skill. An unknown body has its set's statistics."""
    metadata, model = checkpoint.metadata, checkpoint.metadata.model
    processor = metadata.model_copy(update={"embodiments": contract.adapt(metadata.embodiments, dataset)}).processor(
        dataset
    )
    weights = jax.device_put(store.load(checkpoint.folder / manifest.WEIGHTS, ("vision.", "trunk."), dtype="float32"))
    seen = [processor.observation(replace(window, instruction="")) for window in windows]
    room, pooled = max(len(each.prompt) for each in seen), jax.jit(functools.partial(pool, model))
    seen += seen[-1:] * (-len(seen) % heldout.BATCH)
    batches = (seen[first : first + heldout.BATCH] for first in range(0, len(seen), heldout.BATCH))
    views = (loader.stack(batch, model.vision.image_size, dataset.cameras, room) for batch in batches)
    return np.concatenate([pooled(weights, each) for each in views])[: len(windows)]
