"""How far bfloat16 log-probs are from float32's, with each kind of attention, on the device at hand."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from egolap.checkpoints import manifest, store
from egolap.config.jobs import GrpoConfig, RoleConfig
from egolap.data import loader
from egolap.data.mixture import Mixture
from egolap.errors import JobError
from egolap.model import tree
from egolap.model.layers import Weights
from egolap.policy import encode
from egolap.training.mesh import Mesh

LIMIT = 0.1  # on the mean gap in log-prob
SHAPE = 1, 8, 48


def measure(config: GrpoConfig, data: Mixture, start: Path) -> dict[str, Any]:
    found = manifest.Checkpoint.open(start)
    model = found.metadata.model
    views = loader.stack([found.metadata.processor(data).observation(data.train[0])], model.vision.image_size)
    tokens = np.random.default_rng(0).integers(3, model.trunk.vocabulary, SHAPE)
    packed = tree.pack([3], tokens, np.full(SHAPE[:2], SHAPE[2]), config.update.chunk_tokens)

    def score(weights: Weights, views: loader.ObservationBatch, packed: tree.Tree) -> jax.Array:
        return tree.score(model.trunk, weights, encode(model, weights, views), packed, 1.0)

    read = functools.partial(store.load, found.folder / manifest.WEIGHTS, ("vision.", "trunk."))
    with jax.default_matmul_precision("highest"):
        exact = np.asarray(jax.jit(score)(read(dtype="float32"), views, packed))
    gaps: dict[str, Any] = {}
    for attention in ("plain", "fused"):
        try:
            rounded = Mesh.claim("learner", RoleConfig(attention=attention)).jit(score)(
                read(dtype="bfloat16"), views, packed
            )
            gaps[attention] = float(np.abs(rounded - exact).mean())
        except (RuntimeError, NotImplementedError, ValueError) as error:  # cuDNN takes only some shapes and GPUs
            gaps[attention] = str(error).splitlines()[0]
    for attention in {config.learner.attention, config.sampler.attention}:
        if isinstance(gaps[attention], str) or not gaps[attention] < LIMIT:
            raise JobError(f"with {attention} attention, bfloat16 does not match float32: {gaps[attention]}")
    return {f"bfloat16_gap_{attention}": gap for attention, gap in gaps.items()}
