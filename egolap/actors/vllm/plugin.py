"""The trunk as a vLLM model. Stock PaliGemma takes one image, forces a newline and makes the prompt's text causal.

Here images arrive as features, ids are used as given, and all of a request's prompt but its marker attends both ways.
"""

from typing import Any

import torch
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models import gemma2
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.v1.worker.gpu.model_states.default import DefaultModelState


class PrefixState(DefaultModelState):
    """Tells vLLM's attention which range of each request is bidirectional."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.mm_prefix_ranges: dict[str, list[tuple[int, int]]] = {}

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        """Registers a request, whose prompt is bidirectional up to the forced tokens at its end."""
        super().add_request(req_index, new_req_data)
        last = new_req_data.prompt_len - self.model_config.hf_config.marker_tokens - 1
        self.mm_prefix_ranges[new_req_data.req_id] = [(0, max(0, last))]


class Block(torch.nn.Module):
    """Gemma 2's attention and MLP, without its extra norms, soft caps and sliding window."""

    def __init__(self, settings: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = settings.model_config.hf_config
        self.self_attn = gemma2.Gemma2Attention(
            config,
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            config.max_position_embeddings,
            settings.cache_config,
            prefix=f"{prefix}.self_attn",
        )
        self.mlp = gemma2.Gemma2MLP(config.hidden_size, config.intermediate_size, config.hidden_act)
        self.input_layernorm = GemmaRMSNorm(config.hidden_size)
        self.post_attention_layernorm = GemmaRMSNorm(config.hidden_size)

    def forward(self, positions: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Applies attention and the MLP, each with a pre-norm and a residual connection."""
        x = x + self.self_attn(positions, self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


@support_torch_compile
class PrefixGemma(torch.nn.Module):
    """Gemma as a prefix language model, with tied embeddings."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers = torch.nn.ModuleList(Block(vllm_config, f"layers.{i}") for i in range(config.num_hidden_layers))
        self.norm = GemmaRMSNorm(config.hidden_size)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    @staticmethod
    def get_model_state_cls() -> type:
        """Returns the class in which vLLM keeps this model's per-request state."""
        return PrefixState

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Looks up token embeddings, and scales them by √width in float32."""
        rows = self.embed_tokens(input_ids)
        return (rows.float() * rows.shape[-1] ** 0.5).to(rows.dtype)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the final hidden states, from `inputs_embeds` if given, and else from `input_ids`."""
        x: Any = self.embed_input_ids(input_ids) if input_ids is not None and inputs_embeds is None else inputs_embeds
        for block in self.layers:
            x = block(positions, x)
        return self.norm(x)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Projects hidden states onto the vocabulary."""
        return self.logits_processor(self.embed_tokens, hidden_states)

    def load_weights(self, weights: Any) -> set[str]:
        """Loads weights by their names in transformers, and returns the names that were loaded."""
        return AutoWeightsLoader(self).load_weights(weights, mapper=gemma2.Gemma2ForCausalLM.hf_to_vllm_mapper)
