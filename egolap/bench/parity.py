"""How far bfloat16 log-probs are from float32's, with each kind of attention, on the device at hand."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from egolap.checkpoints import manifest, store
from egolap.config.hardware import RoleConfig
from egolap.config.jobs import GrpoConfig
from egolap.data.mixture import Mixture
from egolap.data.observation import ObservationBatch
from egolap.errors import JobError
from egolap.model import tree, trunk, vision
from egolap.model.layers import Weights
from egolap.training.mesh import Mesh

LIMIT = 0.1  # on the mean gap in log-prob
SHAPE = 1, 8, 48


def measure(config: GrpoConfig, data: Mixture, start: Path) -> dict[str, Any]:
    """Returns each kind of attention's mean log-prob gap. Raises if one that the job uses is over `LIMIT`."""
    found = manifest.Checkpoint.open(start)
    model = found.metadata.model
    batch = found.metadata.processor(data).batch([data.train[0].observation])
    tokens = np.random.default_rng(0).integers(3, model.trunk.vocabulary, SHAPE)
    packed = tree.pack([3], tokens, np.full(SHAPE[:2], SHAPE[2]), config.update.chunk_tokens)

    def score(weights: Weights, batch: ObservationBatch, packed: tree.Tree) -> jax.Array:
        prefix = trunk.encode_prefix(model.trunk, weights, vision.observe(model.vision, weights, *batch))
        return tree.score(model.trunk, weights, prefix, packed, 1.0)

    read = functools.partial(store.load, found.folder / manifest.WEIGHTS, ("vision.", "trunk."))
    with jax.default_matmul_precision("highest"):
        exact = np.asarray(jax.jit(score)(read(dtype="float32"), batch, packed))
    gaps: dict[str, Any] = {}
    for attention in ("plain", "fused"):
        try:
            rounded = Mesh.create("learner", RoleConfig(attention=attention)).jit(score)(
                read(dtype="bfloat16"), batch, packed
            )
            gaps[attention] = float(np.abs(rounded - exact).mean())
        except (RuntimeError, NotImplementedError, ValueError) as error:  # cuDNN takes only some shapes and GPUs
            gaps[attention] = str(error).splitlines()[0]
    for attention in {config.learner.attention, config.sampler.attention}:
        if isinstance(gaps[attention], str) or not gaps[attention] < LIMIT:
            raise JobError(f"with {attention} attention, bfloat16 does not match float32: {gaps[attention]}")
    return {f"bfloat16_gap_{attention}": gap for attention, gap in gaps.items()}
