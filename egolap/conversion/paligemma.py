"""PaliGemma, as transformers stores it."""

import json
import re

import tokenizers

from egolap.config.model import BOS, EOS, PAD, ModelConfig, TrunkConfig
from egolap.conversion.family import IMAGE, TANH, Family, Json, modules, their_sizes
from egolap.errors import UserError
from egolap.language.grounding import LOCATIONS
from egolap.language.tokens import SPECIAL

TEXT = "language_model.model."
VISION = "vision_tower.vision_model."
HEAD = "language_model.lm_head"


def text_config(trunk: TrunkConfig) -> Json:
    """Describes the language model as the fields of transformers' `GemmaConfig`."""
    return their_sizes(trunk) | {"model_type": "gemma", "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}


def _respell(key: str) -> str:
    key = re.sub(r"^(language_model\.)?lm_head\b", HEAD, key.removeprefix("model."))
    key = re.sub(r"^language_model\.(model\.)?(?!lm_head)", TEXT, key)
    return re.sub(r"^(vision_tower\.(vision_model\.)?|vision_model\.)", VISION, key)


def _tokenizer(released: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    if tuple(map(released.id_to_token, range(len(SPECIAL)))) != SPECIAL:
        raise UserError(f"the tokenizer does not begin with {', '.join(SPECIAL)}; name PaliGemma's with --tokenizer")
    fields = json.loads(released.to_str())
    # Images are spliced in as features, and need no token.
    fields["added_tokens"] = [token for token in fields["added_tokens"] if token["content"] != IMAGE]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(fields))
    # PaliGemma's file has a token for each location, but no merges that lead to them.
    locations = [text for text in LOCATIONS if tokenizer.token_to_id(text) is not None]
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False, special=False) for text in locations])
    return tokenizer


def _files(model: ModelConfig, tokenizer: tokenizers.Tokenizer, rows: int) -> dict[str, Json]:
    width, side = model.trunk.width, model.vision.image_size
    tokenizer.add_special_tokens([IMAGE])
    vision = their_sizes(model.vision) | {"model_type": "siglip_vision_model", "vision_use_head": False}
    return {
        "config.json": {
            "model_type": "paligemma",
            "architectures": ["PaliGemmaForConditionalGeneration"],
            "text_config": text_config(model.trunk) | {"vocab_size": rows},
            "vision_config": vision,
            "hidden_size": width,
            "projection_dim": width,
            "vocab_size": rows,
            "image_token_index": model.trunk.vocabulary,
        },
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict(zip(("pad_token", "eos_token", "bos_token"), SPECIAL, strict=True)),
        },
        "preprocessor_config.json": {
            "processor_class": "PaliGemmaProcessor",
            "image_processor_type": "SiglipImageProcessor",
            "size": {"height": side, "width": side},
            "image_seq_length": model.vision.patches,
        },
    }


PALIGEMMA = Family(
    name="PaliGemma",
    model_types=("paligemma",),
    modules=modules(TEXT, VISION, "multi_modal_projector.linear", HEAD),
    respell=_respell,
    fixed={
        "text_config": {
            "model_type": ("gemma",),
            "rope_type": ("default",),
            "rope_scaling": (None,),
            "hidden_act": (TANH, "gelu"),  # in Gemma's config, a plain "gelu" also means the tanh form
            "hidden_activation": (TANH, None),
        },
        "vision_config": {"model_type": ("siglip_vision_model",), "layer_norm_eps": (1e-6,), "hidden_act": (TANH,)},
    },
    fields=lambda config, tokenizer: {"vision": {}, "trunk": {}},  # egolap's defaults are PaliGemma's
    tokenizer=_tokenizer,
    files=_files,
)
