"""SmolVLM and SmolVLM2, as transformers stores them: the Idefics3 architecture."""

import json

import tokenizers

from egolap.config.model import ModelConfig
from egolap.conversion.family import IMAGE, TANH, Family, Json, modules, their_sizes
from egolap.errors import UserError

# One turn of the chat, with whole images: OPENING, then AROUND WHOLE image AROUND for each, the prompt, and CLOSING.
START, END, PAD = "<|im_start|>", "<end_of_utterance>", "<|im_end|>"
AROUND, WHOLE = "<fake_token_around_image>", "<global-img>"
OPENING, CLOSING = f"{START}User:", f"{END}\nAssistant:"
CHAT_TEMPLATE = (
    f"{OPENING}{{% for part in messages[0].content %}}"
    f"{{{{ '{IMAGE}' if part.type == 'image' else part.text }}}}{{% endfor %}}{CLOSING}"
)


def _fields(config: Json, tokenizer: tokenizers.Tokenizer) -> dict[str, Json]:
    def ids(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    vision = {
        "pixel_shuffle": config.get("scale_factor", 2),
        "projector_bias": False,
        "opening": ids(OPENING),
        "before_image": ids(AROUND + WHOLE),
        "after_image": ids(AROUND),
        # What transformers takes where a config is silent, as SmolVLM2's is.
        "layers": 12,
        "mlp_width": 3072,
    }
    trunk = {
        "activation": "silu",
        "norm_offset": 0,
        "scale_embeddings": False,
        "tied_head": config.get("tie_word_embeddings", False),
        "causal_prefix": True,
        "before_prompt": [],
        "after_prompt": ids(CLOSING),
        "eos": tokenizer.token_to_id(END),
    }
    return {"vision": vision, "trunk": trunk}


def _tokenizer(released: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    for token in (START, END, PAD, AROUND, WHOLE, IMAGE):
        if released.token_to_id(token) is None:
            raise UserError(f"the tokenizer has no {token}; name SmolVLM's with --tokenizer")
    return released


def _files(model: ModelConfig, tokenizer: tokenizers.Tokenizer, rows: int) -> dict[str, Json]:
    side = {"longest_edge": model.vision.image_size}
    special = {"bos_token": START, "eos_token": END, "pad_token": PAD}
    ids = {f"{name}_id": tokenizer.token_to_id(token) for name, token in special.items()}
    tied = {"tie_word_embeddings": model.trunk.tied_head}
    processor = {"processor_class": "Idefics3Processor"}
    return {
        "config.json": {
            "model_type": "idefics3",
            "architectures": ["Idefics3ForConditionalGeneration"],
            "text_config": their_sizes(model.trunk) | {"model_type": "llama", "vocab_size": rows} | ids | tied,
            "vision_config": their_sizes(model.vision),
            "scale_factor": model.vision.pixel_shuffle,
            "image_token_id": tokenizer.token_to_id(IMAGE),
            "pad_token_id": ids["pad_token_id"],
            **tied,
        },
        "generation_config.json": ids,
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"} | special,
        "chat_template.json": {"chat_template": CHAT_TEMPLATE},
        "processor_config.json": processor | {"image_seq_len": model.vision.image_tokens},
        "preprocessor_config.json": {
            **processor,
            "image_processor_type": "Idefics3ImageProcessor",
            "do_image_splitting": False,
            "size": side,
            "max_image_size": side,
        },
    }


SMOLVLM = Family(
    name="SmolVLM",
    model_types=("idefics3", "smolvlm"),
    modules=modules("model.text_model.", "model.vision_model.", "model.connector.modality_projection.proj", "lm_head"),
    respell=str,
    fixed={
        "text_config": {
            "model_type": ("llama",),
            "rope_type": ("default",),
            "rope_scaling": (None,),
            "hidden_act": ("silu",),
        },
        "vision_config": {"layer_norm_eps": (1e-6,), "hidden_act": (TANH,)},
    },
    fields=_fields,
    tokenizer=_tokenizer,
    files=_files,
)
