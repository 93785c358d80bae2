"""How far bfloat16 is from float32, forward and backward, with each kind of attention, on the device at hand."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from egolap.checkpoints import manifest, store
from egolap.config.hardware import RoleConfig
from egolap.data.mixture import Mixture
from egolap.data.observation import ObservationBatch
from egolap.errors import UserError
from egolap.model import tree, trunk, vision
from egolap.model.layers import Weights
from egolap.training.mesh import Mesh

SHAPE = 1, 8, 48  # of the completions, which are one chunk
ATTENTION_INPUTS = (".q.kernel", ".k.kernel", ".v.kernel")


class Gaps(NamedTuple):
    """The distance from float32."""

    logprob: float  # the mean, in absolute value
    gradient: float  # relative, in norm

    @property
    def is_small(self) -> bool:
        return self.logprob < 0.1 and self.gradient < 0.1


def probe(
    data: Mixture, start: Path, precision: str, role: RoleConfig, suffixes: tuple[str, ...] = ("",)
) -> Callable[[], tuple[Weights, Float[Array, "B G T"]]]:
    """Returns a call that gives random tokens' log-probs, after their gradient for the weights with these suffixes."""
    found = manifest.Checkpoint.open(start)
    model = found.metadata.model
    batch = found.metadata.processor(data).batch([data.train[0].observation])
    tokens = np.random.default_rng(0).integers(3, model.trunk.vocabulary, SHAPE)
    packed = tree.pack([3], tokens, np.full(SHAPE[:2], SHAPE[2]), chunk_tokens=tokens.size)

    def score(trained: Weights, frozen: Weights, batch: ObservationBatch, packed: tree.Tree) -> tuple[Array, Array]:
        weights = trained | frozen
        prefix = trunk.encode_prefix(model.trunk, weights, vision.observe(model.vision, weights, *batch))
        logprobs = tree.score_chunk(model.trunk, weights, prefix, packed.chunk(jnp.int32(0)), packed.tokens, 1.0)
        return logprobs.mean(), logprobs

    mesh = Mesh.create("learner", role)
    frozen = store.load(found.folder / manifest.WEIGHTS, ("vision.", "trunk."), mesh.sharding, precision)
    trained = {name: frozen.pop(name) for name in list(frozen) if name.endswith(suffixes)}
    return functools.partial(mesh.jit(jax.grad(score, has_aux=True)), trained, frozen, batch, packed)


def measure(data: Mixture, start: Path) -> dict[str, Gaps | str]:
    """Returns the gaps of each kind of attention, or the reason why this device lacks that kind."""

    def run(precision: str, role: RoleConfig) -> tuple[np.ndarray, np.ndarray]:
        gradients, logprobs = jax.device_get(probe(data, start, precision, role, ATTENTION_INPUTS)())
        return logprobs, np.concatenate([each.ravel() for each in gradients.values()], dtype=np.float32)

    exact_logprobs, exact_gradient = run("float32", RoleConfig())
    gaps: dict[str, Gaps | str] = {}
    for role in (RoleConfig(attention="plain"), RoleConfig(attention="fused")):
        try:
            logprobs, gradient = run("bfloat16", role)
        except UserError as error:
            gaps[role.attention] = str(error)
        else:
            relative = np.linalg.norm(gradient - exact_gradient) / np.linalg.norm(exact_gradient)
            gaps[role.attention] = Gaps(float(np.abs(logprobs - exact_logprobs).mean()), float(relative))
    return gaps
