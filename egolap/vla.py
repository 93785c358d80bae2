"""The model as a Flax NNX module, over the pure functions of `egolap.model`, whose docstring lists the axes."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from egolap import files
from egolap.checkpoints import manifest, store
from egolap.checkpoints.manifest import Checkpoint, ModelMetadata
from egolap.data.observation import ObservationBatch
from egolap.errors import UserError
from egolap.model import decoding, expert, head, trunk, vision
from egolap.model.decoding import Decoded
from egolap.model.layers import Weights, scope
from egolap.model.trunk import Prefix

PRECISIONS = ("float32", "bfloat16")
Actions = Float[Array | np.ndarray, "B steps size"]
_ATTRIBUTES = {"in": "action_in", "out": "action_out"}  # of the expert's two projections, since `in` is a keyword


class Parameters(nnx.Module):
    """A part of the model, with an attribute for each weight or smaller part. Numbered blocks are in `layers`."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        children: dict[str, dict[str, Any]] = {}
        for name, value in weights.items():
            first, _, rest = name.partition(".")
            if rest:
                children.setdefault(first, {})[rest] = value
            else:
                setattr(self, name, nnx.Param(jnp.asarray(value)))
        numbers = sorted(filter(str.isdecimal, children), key=int)
        if numbers:
            self.layers = nnx.List([Parameters(children.pop(number)) for number in numbers])
        for name, child in children.items():
            setattr(self, _ATTRIBUTES.get(name, name), Parameters(child))

    def find(self, name: str) -> Array:
        """Returns the weight that a checkpoint calls `name`, such as `0.q.kernel` for `layers[0].q.kernel`."""
        node: Any = self
        for part in name.split("."):
            node = node.layers[int(part)] if part.isdecimal() else getattr(node, _ATTRIBUTES.get(part, part))
        return node[...]


class _Static:
    """What is not an array, in a form that `jit` can hash and compare quickly. Metadata itself has no hash."""

    def __init__(self, metadata: ModelMetadata, names: tuple[str, ...]) -> None:
        self.metadata, self.names = metadata, names
        self._hash = hash((metadata.model, names))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        # Tuples compare their items by identity first.
        return isinstance(other, _Static) and (self.metadata, self.names) == (other.metadata, other.names)


class VLA(nnx.Module):
    """A vision-language-action model: a SigLIP encoder, a Gemma or Llama trunk, and a flow-matching action expert.

    `vision`, `trunk` and `expert` hold `nnx.Param`s, as in `vla.trunk.layers[0].q.kernel`. The methods are pure and
    not compiled: call them under `nnx.jit` or `nnx.grad` to train, and through `jit` for inference.
    """

    def __init__(self, metadata: ModelMetadata, weights: Mapping[str, Any]) -> None:
        """Builds the module from a flat dict of weights, named as in `egolap.model.weights`."""
        self._static = _Static(metadata, tuple(sorted(weights)))
        self.vision = Parameters(scope(weights, "vision"))
        self.trunk = Parameters(scope(weights, "trunk"))
        self.expert = Parameters(scope(weights, "expert"))

    @classmethod
    def from_checkpoint(cls, checkpoint: files.PathLike | Checkpoint, precision: str = "float32") -> Self:
        """Loads a checkpoint. A run's folder gives its best checkpoint if it keeps one, and else its newest."""
        if precision not in PRECISIONS:
            raise UserError(f"precision is {precision!r}; give one of {', '.join(PRECISIONS)}")

        def load() -> tuple[ModelMetadata, dict[str, Any]]:
            found = checkpoint if isinstance(checkpoint, Checkpoint) else manifest.find(checkpoint)
            return found.metadata, store.load(found.folder / manifest.WEIGHTS, dtype=precision)

        metadata, weights = manifest.despite_pruning(load)
        return cls(metadata, jax.device_put(weights))

    @property
    def metadata(self) -> ModelMetadata:
        """The model's dimensions, tokenizer, text conventions and robots."""
        return self._static.metadata

    def weights(self) -> Weights:
        """Returns the flat dict of weights that the pure functions take. Modules that you added are not in it."""
        weights = {}
        for name in self._static.names:
            part, _, rest = name.partition(".")
            weights[name] = getattr(self, part).find(rest)
        return weights

    def jit[Result](self, function: Callable[..., Result], **options: Any) -> Callable[..., Result]:
        """Compiles `function(vla, ...)` with the weights as they are now, as in `vla.jit(VLA.encode)(batch)`.

        `nnx.jit` walks the module at every call, which takes as long as a small model does. This walks it once.
        `options` go to `jax.jit`, which counts the module as argument 0.
        """
        graph, state = nnx.split(self)
        arrays, structure = jax.tree.flatten(state)

        def call(arrays: list[Array], *args: Any, **kwargs: Any) -> Result:
            return function(nnx.merge(graph, jax.tree.unflatten(structure, arrays)), *args, **kwargs)

        return functools.partial(jax.jit(call, **options), arrays)

    def encode(self, batch: ObservationBatch, remat: bool = False) -> Prefix:
        """Encodes images and prompts into the keys and values that text and actions attend to.

        With `remat`, a backward pass computes each block's activations again, to save memory.
        """
        return self._run_prefix(batch, remat)[1]

    def features(
        self, batch: ObservationBatch, remat: bool = False
    ) -> tuple[Float[Array, "B P D"], Bool[Array, "B P"]]:
        """Returns the trunk's final states of image and prompt tokens, and a mask that is false for padding."""
        states, prefix = self._run_prefix(batch, remat)
        return states, prefix.mask

    def sample_actions(self, prefix: Prefix, noise: Actions) -> Float[Array, "B steps size"]:
        """Turns standard normal `noise` into a chunk of normalised actions."""
        return expert.integrate(self.metadata.model, self._weights_with_expert(), prefix, jnp.asarray(noise))

    def flow_loss(
        self, prefix: Prefix, actions: Actions, noise: Actions, time: Float[Array | np.ndarray, " B"]
    ) -> Float[Array, " B"]:
        """Returns each sample's flow-matching loss for normalised `actions`. `time` is 0 at them and 1 at the noise.

        Its gradient reaches the trunk through `prefix`. Pass `jax.lax.stop_gradient(prefix)` to insulate the trunk.
        """
        inputs = jnp.asarray(actions), jnp.asarray(noise), jnp.asarray(time)
        return expert.flow_loss(self.metadata.model, self._weights_with_expert(), prefix, *inputs)

    def decode(
        self,
        prefix: Prefix,
        marker: Sequence[int] | Int[Array | np.ndarray, " M"],
        uniforms: Float[Array | np.ndarray, "B G T"],
        temperature: float = 1.0,
    ) -> Decoded:
        """Samples G completions of up to T tokens for each observation.

        `marker` holds the forced first tokens, from `Tokenizer.marker`. `uniforms` has a random number in [0, 1) for
        each token, or `decoding.GREEDY` to take the likeliest.
        """
        config = self.metadata.model.trunk
        return decoding.decode(config, self.weights(), prefix, jnp.asarray(marker), jnp.asarray(uniforms), temperature)

    def logprobs(
        self,
        prefix: Prefix,
        marker: Sequence[int] | Int[Array | np.ndarray, " M"],
        tokens: Int[Array | np.ndarray, "B G T"],
        lengths: Int[Array | np.ndarray, "B G"],
        temperature: float = 1.0,
    ) -> Float[Array, "B G T"]:
        """Returns the log-prob of each token that follows `marker`, by teacher forcing, and zero past `lengths`."""
        weights, forced, tokens = self.weights(), jnp.asarray(marker), jnp.asarray(tokens)
        batch, group, limit = tokens.shape
        inputs = jnp.concatenate([jnp.broadcast_to(forced, (batch, group, len(forced))), tokens[..., :-1]], axis=-1)
        offsets = jnp.arange(inputs.shape[-1])[None, None]
        causal = jnp.tri(inputs.shape[-1], dtype=bool)[None, None]
        states, _ = trunk.run_text(
            self.metadata.model.trunk, weights, prefix.for_text(forced[:1]), inputs, offsets, causal
        )

        predicting = states[:, :, -limit:].reshape(batch, group * limit, -1)
        nodes = jnp.broadcast_to(jnp.arange(group * limit).reshape(group, limit), tokens.shape)
        logprobs = head.logprobs(weights, predicting, nodes, tokens, temperature)
        return jnp.where(jnp.arange(limit) < lengths[..., None], logprobs, 0.0)

    def save(self, folder: files.PathLike, metadata: ModelMetadata | None = None) -> None:
        """Writes `weights()` in float32 to a new local folder, as a checkpoint that `serve` and `--init` take.

        Give `metadata` if training has changed what it says, such as the robots or `expert_trained`.
        """

        def tensors() -> Iterator[tuple[str, np.ndarray]]:
            for name, weight in self.weights().items():
                tensor = np.asarray(weight, np.float32)
                if not np.isfinite(tensor).all():
                    raise UserError(f"{name} holds NaN or infinity, so nothing was saved; lower the learning rate")
                yield name, tensor

        with files.new_folder(folder) as scratch:
            store.write_streamed(files.path(scratch), tensors(), metadata or self.metadata)

    def _run_prefix(self, batch: ObservationBatch, remat: bool) -> tuple[Float[Array, "B P D"], Prefix]:
        model, weights = self.metadata.model, self.weights()
        inputs = vision.observe(model.vision, weights, *batch, remat=remat)
        return trunk.run_prefix(model.trunk, weights, inputs, remat)

    def _weights_with_expert(self) -> Weights:
        weights = self.weights()
        if not scope(weights, "expert"):
            raise UserError("this checkpoint has no action expert; run `egolap pretrain --init` on it first")
        return weights
