"""Loads the export that this file lies in. It runs in openpi's environment, and needs no egolap.

    policy = runpy.run_path("EXPORT/openpi_config.py")["policy"]()
    actions = policy.infer({"images": {"base": image}, "state": state, "prompt": "pick up the cup"})["actions"]

openpi's own configs would write π0.5's prompt, whichever one the model was trained on.
"""

import json
import runpy
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
from openpi import transforms
from openpi.models import model, pi0_config
from openpi.policies import policy_config
from openpi.training import config as training

HERE = Path(__file__).parent.absolute()
METADATA = json.loads((HERE / "egolap.json").read_bytes())
EXPERT = METADATA["model"]["expert"]
CAMERAS = ("base", "left_wrist", "right_wrist")
SIDE = METADATA["model"]["vision"]["image_size"]
MAX_TOKENS = 256
Data = dict[str, Any]


def config(embodiment: str | None = None, dtype: str = "bfloat16") -> training.TrainConfig:
    """Returns openpi's config for one of the export's robots. `embodiment` is needed only if it has several."""
    names = list(METADATA["embodiments"])
    name = embodiment or (names[0] if len(names) == 1 else "")
    if name not in names:
        raise ValueError(f"give one of these embodiments: {', '.join(names)}")
    robot = METADATA["embodiments"][name]
    tokenizer = tokenizers.Tokenizer.from_file(str(HERE / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    write_prompt = runpy.run_path(str(HERE / "prompt.py"))["write_prompt"]

    def tokenize(data: Data) -> Data:
        data = dict(data)
        state = data["state"].clip(-1, 1) if robot["category"] else data["state"]
        text = write_prompt(str(data.pop("prompt")), robot["frame"], state, METADATA["conventions"]["prompt"])
        ids = [*METADATA["model"]["trunk"]["before_prompt"], *tokenizer.encode(text, add_special_tokens=False).ids]
        if len(ids) > MAX_TOKENS:
            raise ValueError(f"the prompt has over {MAX_TOKENS} tokens; shorten its instruction")
        padded = np.pad(ids, (0, MAX_TOKENS - len(ids)))
        return data | {"tokenized_prompt": padded, "tokenized_prompt_mask": np.arange(MAX_TOKENS) < len(ids)}

    def own_columns(data: Data) -> Data:
        actions = data["actions"][..., : len(robot["statistics"]["actions"]["low"])]
        return data | {"actions": actions.clip(-1, 1) if robot["clipped"] else actions}

    inputs = [transforms.ResizeImages(SIDE, SIDE), tokenize, transforms.PadStatesAndActions(EXPERT["size"])]
    return training.TrainConfig(
        name="egolap",
        model=pi0_config.Pi0Config(
            pi05=True, dtype=dtype, action_dim=EXPERT["size"], action_horizon=EXPERT["steps"], max_token_len=MAX_TOKENS
        ),
        data=training.SimpleDataConfig(
            assets=training.AssetsConfig(assets_dir=str(HERE / "assets"), asset_id=name.replace("/", "_")),
            data_transforms=lambda _: transforms.Group(inputs=[_fill_cameras]),
            model_transforms=lambda _: transforms.Group(inputs=inputs, outputs=[own_columns]),
        ),
    )


def policy(embodiment: str | None = None, dtype: str = "bfloat16") -> Any:
    """Returns openpi's `Policy` for one of the export's robots."""
    # On a CPU, openpi's JAX 0.5 returns the noise unchanged from a sampler that it loads from this cache.
    jax.config.update("jax_enable_compilation_cache", False)
    steps = {"num_steps": EXPERT["denoising_steps"]}
    return policy_config.create_trained_policy(config(embodiment, dtype), HERE, sample_kwargs=steps)


def _fill_cameras(data: Data) -> Data:
    """Gives the images openpi's names, and masks the cameras that are missing."""
    data = dict(data)
    images, black = data.pop("images"), np.zeros((SIDE, SIDE, 3), np.uint8)
    if not images or images.keys() - set(CAMERAS):
        raise ValueError(f"images must have some of these cameras: {', '.join(CAMERAS)}")
    names = dict(zip(model.IMAGE_KEYS, CAMERAS, strict=True))
    data["image"] = {theirs: images.get(ours, black) for theirs, ours in names.items()}
    data["image_mask"] = {theirs: np.bool_(ours in images) for theirs, ours in names.items()}
    return data
