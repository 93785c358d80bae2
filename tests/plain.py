"""The oracle: transformers' PaliGemma or SmolVLM, on one full sequence for each completion, with a dense mask."""

import numpy as np
import torch
import transformers as hf

from egolap.config.model import ExpertConfig, ModelConfig, TrunkConfig, VisionConfig
from egolap.model import weights as layouts

# No two widths are equal, so a transposed matrix cannot pass.
MODEL = ModelConfig(
    vision=VisionConfig(image_size=12, patch_size=4, layers=2, width=12, mlp_width=20, heads=3),
    trunk=TrunkConfig(layers=2, width=20, mlp_width=28, heads=4, kv_heads=2, head_size=8, vocabulary=150),
    expert=ExpertConfig(width=10, mlp_width=18),
)
# SmolVLM's architecture. The trunk's ε is large enough to matter.
SMOL = ModelConfig(
    vision=VisionConfig(
        image_size=12, patch_size=2, layers=2, width=12, mlp_width=20, heads=3, pixel_shuffle=3, projector_bias=False,
        opening=(1, 20, 21), before_image=(147, 146), after_image=(147,),
    ),
    trunk=TrunkConfig(
        layers=2, width=20, mlp_width=28, heads=4, kv_heads=2, head_size=8, vocabulary=150, activation="silu",
        norm_offset=0, norm_epsilon=0.01, rope_base=300, scale_embeddings=False, tied_head=False, causal_prefix=True,
        before_prompt=(), after_prompt=(149, 22), eos=149,
    ),
    expert=MODEL.expert,
)  # fmt: skip
FAMILIES = {"paligemma": MODEL, "smolvlm": SMOL}
TRUNK_PARTS = {
    "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj", "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm", **{x: f"self_attn.{x}_proj" for x in "qkvo"},
}  # fmt: skip
VISION_PARTS = {
    "up": "mlp.fc1", "down": "mlp.fc2", "attention_norm": "layer_norm1", "mlp_norm": "layer_norm2",
    "o": "self_attn.out_proj", **{x: f"self_attn.{x}_proj" for x in "qkv"},
}  # fmt: skip
OTHERS = {
    "trunk.embedding": "language_model.embed_tokens",
    "trunk.norm": "language_model.norm",
    "vision.patch": "vision_tower.embeddings.patch_embedding",
    "vision.position": "vision_tower.embeddings.position_embedding",
    "vision.norm": "vision_tower.post_layernorm",
    "vision.projector": "multi_modal_projector.linear",
}


def random_weights(seed, model=MODEL):
    """Nothing is left at zero, where gates and biases would hide mistakes."""
    tensors = {name: tensor._replace(std=tensor.std or 0.3) for name, tensor in layouts.parameter_specs(model).items()}
    return layouts.initialise(tensors, seed)


def their_name(name, model=MODEL):
    if model.trunk.causal_prefix:
        if name == "trunk.head":
            return "lm_head.weight"
        theirs = their_name(name).replace("language_model", "text_model").replace("vision_tower", "vision_model")
        return theirs.replace("multi_modal_projector.linear", "connector.modality_projection.proj")
    tower, layer, *rest = name.split(".")
    leaf = "bias" if name.endswith(".bias") else "weight"
    if not layer.isdigit():
        return f"model.{OTHERS[f'{tower}.{layer}']}.{leaf}"
    if tower == "trunk":
        return f"model.language_model.layers.{layer}.{TRUNK_PARTS[rest[0]]}.{leaf}"
    return f"model.vision_tower.encoder.layers.{layer}.{VISION_PARTS[rest[0]]}.{leaf}"


def configuration(model):
    vision, trunk = model.vision, model.trunk
    text = {
        "vocab_size": trunk.vocabulary, "hidden_size": trunk.width, "intermediate_size": trunk.mlp_width,
        "num_hidden_layers": trunk.layers, "head_dim": trunk.head_size, "num_attention_heads": trunk.heads,
        "num_key_value_heads": trunk.kv_heads,
    }  # fmt: skip
    encoder = {
        "hidden_size": vision.width, "intermediate_size": vision.mlp_width, "num_hidden_layers": vision.layers,
        "num_attention_heads": vision.heads, "image_size": vision.image_size, "patch_size": vision.patch_size,
    }  # fmt: skip
    if trunk.causal_prefix:
        text |= {"model_type": "llama", "rms_norm_eps": trunk.norm_epsilon, "rope_theta": trunk.rope_base}
        return hf.Idefics3Config(
            text_config=text, vision_config=encoder, scale_factor=vision.pixel_shuffle, image_token_id=0,
            pad_token_id=2,
        )  # fmt: skip
    return hf.PaliGemmaConfig(
        text_config=text | {"model_type": "gemma"},
        vision_config=encoder | {"model_type": "siglip_vision_model", "vision_use_head": False},
        projection_dim=trunk.width, hidden_size=trunk.width, vocab_size=trunk.vocabulary,
        image_token_index=trunk.vocabulary,
    )  # fmt: skip


def network(weights, model=MODEL):
    network, vision = hf.AutoModelForImageTextToText.from_config(configuration(model)).eval(), model.vision
    parameters = dict(network.named_parameters())
    for name, value in weights.items():
        if name == "vision.patch.kernel":
            value = value.reshape(vision.patch_size, vision.patch_size, 3, -1).transpose(3, 2, 0, 1)
        elif name.endswith(".kernel"):
            value = value.T
        if not name.startswith("expert."):
            parameters.pop(their_name(name, model)).data.copy_(torch.tensor(np.array(value)))
    assert not parameters
    return network


def forward(network, pixels, prompt, text, **options):
    pixels = torch.tensor(pixels / 127.5 - 1, dtype=torch.float32).permute(0, 3, 1, 2)
    if isinstance(network, hf.Idefics3ForConditionalGeneration):
        ids = [1, 20, 21, *[147, 146, 0, 0, 0, 0, 147] * len(pixels), *prompt, *text]  # SMOL's template
        return network(input_ids=torch.tensor([ids]), pixel_values=pixels[None], **options)
    image = [network.config.image_token_index] * len(pixels) * network.config.text_config.num_image_tokens
    ids = torch.tensor([[*image, *prompt, *text]])
    kinds = (torch.arange(ids.shape[1]) >= ids.shape[1] - len(text)).long()[None]
    return network(
        input_ids=ids, pixel_values=pixels, token_type_ids=kinds, attention_mask=torch.ones_like(ids), **options
    )


def logprobs(network, pixels, prompt, marker, completion, temperature=1.0):
    completion = [int(token) for token in completion]
    logits = forward(network, pixels, prompt, [*marker, *completion]).logits[0, -len(completion) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


def grpo_loss(new, old, reference, advantage, weight=1):
    """One completion's loss, with the paper's clip range and KL weight."""
    ratio, d = (new - old).exp(), reference - new
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return (0.02 * (d.exp() - d - 1) - weight * gain).mean()


def gradients(network, names, model=MODEL):
    found = {name: network.get_parameter(their_name(name, model)).grad.numpy() for name in names}
    return {name: value.T if name.endswith(".kernel") else value for name, value in found.items()}


def velocity(weights, layers, noisy, time, model=MODEL):
    """The action expert for one sample, head by head in float64, on a transformers cache of the prefix."""
    w = {name.removeprefix("expert."): value.astype(np.float64) for name, value in weights.items()}
    heads, size = model.trunk.heads, model.trunk.head_size

    def dense(name, x):
        return x @ w[f"{name}.kernel"] + w.get(f"{name}.bias", 0)

    def ada(name, x):
        scale, shift, gate = np.split(dense(name, condition), 3)
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * (1 + scale) + shift, gate

    def turned(x, first):
        positions = first + np.arange(len(x))
        z = (x[:, : size // 2] + 1j * x[:, size // 2 :]) * np.exp(
            1j * np.outer(positions, 1e4 ** -np.arange(0, 1, 2 / size))
        )
        return np.hstack([z.real, z.imag])

    angles = 2 * np.pi * time / (0.004 * 1000 ** np.linspace(0, 1, model.expert.width // 2))
    condition = np.hstack([np.sin(angles), np.cos(angles)])
    for name in ("time_in", "time_out"):
        condition = (y := dense(name, condition)) / (1 + np.exp(-y))
    x = dense("in", noisy)
    for i, layer in enumerate(layers):
        keys, values = layer.keys[0].detach().numpy(), layer.values[0].detach().numpy()
        h, gate = ada(f"{i}.attention_norm", x)
        q, k, v = (dense(f"{i}.{name}", h).reshape(len(x), -1, size) for name in "qkv")
        first, mixed = keys.shape[1] + 1, []  # transformers counts positions from 1
        for head in range(heads):
            j = head * model.trunk.kv_heads // heads
            shares = np.exp(turned(q[:, head], first) @ np.vstack([keys[j], turned(k[:, j], first)]).T / size**0.5)
            mixed.append(shares / shares.sum(1, keepdims=True) @ np.vstack([values[j], v[:, j]]))
        x = x + gate * dense(f"{i}.o", np.hstack(mixed))
        h, gate = ada(f"{i}.mlp_norm", x)
        g = dense(f"{i}.gate", h)
        gelu = g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3)))
        x = x + gate * dense(f"{i}.down", gelu * dense(f"{i}.up", h))
    return dense("out", ada("norm", x)[0])


def assert_close(found, expected, tolerance=1e-4):
    """Each tensor, relative to its own size."""
    assert found.keys() == expected.keys()
    for name in expected:
        assert np.linalg.norm(found[name] - expected[name]) < tolerance * np.linalg.norm(expected[name]), name
