"""Made the files beside this one, in openpi's own environment (commit 15a9616, Orbax 0.11.13).

A tiny π0.5 with random weights, saved as a training run saves it, and what openpi's model code computes from it.
"""

import json
from pathlib import Path

import flax.nnx as nnx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from openpi.models import gemma, model, pi0, pi0_config, siglip

HERE = Path(__file__).parent.absolute()
SIZES = {"gemma_2b": {"width": 20, "mlp_dim": 28}, "gemma_300m": {"width": 10, "mlp_dim": 18}}
gemma.PALIGEMMA_VOCAB_SIZE = 400
gemma.get_config = lambda name: gemma.Config(depth=2, num_heads=4, num_kv_heads=1, head_dim=8, **SIZES[name])
siglip.decode_variant = lambda _: {"width": 12, "depth": 2, "mlp_dim": 20, "num_heads": 3, "patch_size": (14, 14)}
CONFIG = pi0_config.Pi0Config(pi05=True, dtype="float32", action_dim=7, action_horizon=16, max_token_len=12)


def compute(network):
    """The third camera is missing. Nine prompt tokens are followed directly by text, as in LAP."""
    rng = np.random.default_rng(1)
    pixels = rng.integers(0, 256, (3, 28, 28, 3), np.uint8)
    ids, noise = rng.integers(3, 400, (1, 14)), rng.standard_normal((1, 16, 7), np.float32)

    def observe(tokens):
        images = jnp.array(pixels).repeat(8, 1).repeat(8, 2)[:, None] / np.float32(127.5) - 1
        return model.Observation(
            images=dict(zip(model.IMAGE_KEYS, images, strict=True)),
            image_masks=dict(zip(model.IMAGE_KEYS, jnp.array([[1], [1], [0]], bool), strict=True)),
            state=jnp.zeros((1, 7), np.float32),
            tokenized_prompt=jnp.array(tokens),
            tokenized_prompt_mask=tokens > 0,
        )

    actions = network.sample_actions(jax.random.key(0), observe(np.pad(ids[:, :9], [(0, 0), (0, 3)])), noise=noise)
    tokens, live, causal = network.embed_prefix(observe(ids))
    mask = pi0.make_attn_mask(live, causal.at[-5:].set(True))
    (states, _), _ = network.PaliGemma.llm([tokens, None], mask=mask, positions=live.cumsum(1) - 1)
    table = network.PaliGemma.llm.embedder["input_embedding"].value
    logprobs = jax.nn.log_softmax(states[0, -6:-1] @ table.T)[np.arange(5), ids[0, 9:]]
    return {"pixels": pixels[:2], "ids": ids[0], "noise": noise[0], "actions": actions[0], "logprobs": logprobs}


if __name__ == "__main__":
    network, rng = CONFIG.create(jax.random.key(0)), np.random.default_rng(0)
    state = jax.tree.map(lambda x: x + 0.2 * rng.standard_normal(x.shape, np.float32), nnx.state(network))
    nnx.update(network, state)
    ocp.PyTreeCheckpointer().save(HERE / "params", {"params": state}, force=True)
    np.savez(HERE / "expected.npz", **compute(network))
    limits = {
        name: {"q01": [-0.1 * (i + 1) for i in range(size)], "q99": [0.5] * size}
        for name, size in {"state_eef_pose": 10, "actions": 7}.items()
    }
    (HERE / "assets/combined").mkdir(parents=True, exist_ok=True)
    (HERE / "assets/combined/norm_stats.json").write_text(json.dumps({"norm_stats": limits}))
