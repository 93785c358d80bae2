"""A vLLM engine in this process, set up so that what it samples is the policy's own distribution."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped

from egolap import wire
from egolap.actors.requests import SamplerSettings
from egolap.config.model import EOS, PAD, ModelConfig
from egolap.conversion import hf, paligemma
from egolap.data.episode import CAMERAS
from egolap.errors import UserError
from egolap.language.tokens import MAX_PROMPT_TOKENS, REPEAT_LAST_PROMPT_TOKEN
from egolap.model.decoding import Decoded

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it looks up a route to a public address
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # weights then go in without being serialised
    "VLLM_CONFIGURE_LOGGING": "0",  # it would write to standard output
}
MAX_SEQUENCES = 1024
PREFILLS = 8  # of the longest prompts, in one forward pass


def engine_dtype(settings: SamplerSettings) -> str:
    """Returns the precision that vLLM runs in.

    Adapters reach it merged into their kernels. bfloat16 would round most of their effect away, while the learner
    applies them separately, so with adapters it is float32.
    """
    return "float32" if settings.lora_rank else settings.precision


class Engine:
    """Samples groups from image features and prompts. It has no weights until `load`."""

    def __init__(self, settings: SamplerSettings, model: ModelConfig, marker: list[int]) -> None:
        os.environ.update(ENVIRONMENT)
        try:
            import torch
            import vllm
        except ImportError:
            raise UserError("sampling.backend=vllm needs the `vllm` extra; install it, or set sampler.python") from None
        from vllm.platforms import current_platform

        if not current_platform.device_type:
            raise UserError("sampling.backend=vllm finds no GPU; use sampling.backend=jax")
        self._torch, self._vllm, self._sampling = torch, vllm, settings.sampling
        self._dtype = engine_dtype(settings)
        self._marker = [token for token in marker if token != REPEAT_LAST_PROMPT_TOKEN]
        longest = model.vision.tokens(len(CAMERAS)) + MAX_PROMPT_TOKENS + len(marker) + settings.sampling.limit
        hf_config = paligemma.text_config(model.trunk) | {
            "architectures": ["PrefixGemma"],
            "marker_tokens": len(self._marker),
            "is_mm_prefix_lm": True,  # only attention back ends that honour a two-way range may be chosen
            "head_dtype": "float32",
            "max_position_embeddings": longest,
            "query_pre_attn_scalar": model.trunk.head_size,
            "layer_types": ["full_attention"] * model.trunk.layers,
        }
        vllm.ModelRegistry.register_model("PrefixGemma", "egolap.actors.vllm.plugin:PrefixGemma")
        self._folder = tempfile.TemporaryDirectory(prefix="egolap-vllm-")
        Path(self._folder.name, "config.json").write_text(json.dumps(hf_config))
        self._llm = vllm.LLM(
            self._folder.name,
            load_format="dummy",
            dtype=self._dtype,
            skip_tokenizer_init=True,
            generation_config="vllm",
            enable_prompt_embeds=True,
            enable_prefix_caching=True,  # by which a group shares one prefill
            enable_chunked_prefill=False,  # the first half of a split prompt could not see the second
            logprobs_mode="processed_logprobs",  # after the temperature
            max_model_len=longest,
            max_num_seqs=min(MAX_SEQUENCES, settings.request_size * settings.sampling.group_size),
            max_num_batched_tokens=min(PREFILLS, settings.request_size) * longest + MAX_SEQUENCES,
            gpu_memory_utilization=0.05,  # only what must be free at the start; vLLM's 0.92 leaves JAX no room
            kv_cache_memory_bytes=int(settings.sampling.cache_gib * 2**30),
            disable_log_stats=True,
        )

    def load(self, trunk: Mapping[str, Any]) -> None:
        """Overwrite the weights in place, and forget what was computed with the old ones."""
        named = (
            (
                paligemma.PALIGEMMA.their_name(name).removeprefix(paligemma.TEXT),
                self._tensor(hf.to_theirs(name, tensor)),
            )
            for name, tensor in trunk.items()
        )
        self._llm.apply_model(lambda model: model.load_weights(named))
        self._reset_prefix_cache()

    def draw(
        self, features: Sequence[Shaped[np.ndarray, "I D"]], prompts: Sequence[list[int]], seeds: Sequence[int]
    ) -> Decoded:
        """Samples one group for each prompt. vLLM seeds a group's completions with its seed plus 0, 1, 2…"""
        sampling, shape = self._sampling, (len(prompts), self._sampling.group_size)
        options = {
            "n": sampling.group_size,
            "temperature": sampling.temperature,
            "max_tokens": sampling.limit,
            "logprobs": 0,
            "flat_logprobs": True,
            "detokenize": False,
            "ignore_eos": True,
            "stop_token_ids": [] if sampling.ignore_eos else [EOS],
        }
        params = [self._vllm.SamplingParams(seed=seed * sampling.group_size, **options) for seed in seeds]
        outputs = self._llm.generate(list(map(self._request, features, prompts)), params, use_tqdm=False)
        self._reset_prefix_cache()  # so that a request's result cannot depend on those before it
        tokens, logprobs = np.zeros((*shape, sampling.limit), np.int32), np.zeros((*shape, sampling.limit), np.float32)
        lengths, finished = np.zeros(shape, np.int32), np.zeros(shape, bool)
        for b, output in enumerate(outputs):
            for each in output.outputs:
                g, ids = each.index, each.token_ids
                tokens[b, g, : len(ids)], logprobs[b, g, : len(ids)] = ids, each.logprobs.logprobs
                lengths[b, g], finished[b, g] = len(ids), each.finish_reason == "stop"
        return Decoded(tokens, logprobs, lengths, finished)  # type: ignore[arg-type]

    def _request(self, features: Shaped[np.ndarray, "I D"], prompt: list[int]) -> dict[str, Any]:
        ids = [*prompt, *self._marker]
        return {
            "prompt_embeds": self._tensor(np.pad(features, [(0, len(ids)), (0, 0)])),
            "prompt_token_ids": [PAD] * len(features) + ids,
            "prompt_is_token_ids": [False] * len(features) + [True] * len(ids),
            # The cache assumes that a token's keys depend only on those before it. Here they depend on all the prompt.
            "cache_salt": wire.digest({"features": features, "ids": ids}),
        }

    def _tensor(self, array: Any) -> Any:
        """An array as a torch tensor, by way of its bits, since torch does not know NumPy's bfloat16."""
        array = np.asarray(array).astype(self._dtype)
        return self._torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(self._torch, array.dtype.name))

    def _reset_prefix_cache(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache")
