"""vLLM's own scheduler, GPU model runner, sampler and attention kernel, in Triton's interpreter."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class Interpreted(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has no compiled CPU operations. Only these two are reached, and neither changes a result."""
        torch.ops._C.init_cpu_memory_env = lambda *_: None
        torch.cuda.get_device_capability = lambda *_: (8, 0)

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Keep the GPU's kernels."""

    @classmethod
    def check_and_update_config(cls, config):
        from vllm.config import CompilationMode

        config.model_config.enforce_eager, config.cache_config.block_size = True, 16
        config.compilation_config.mode, config.compilation_config.custom_ops = CompilationMode.NONE, ["none"]
        config.cache_config.user_specified_block_size = True
        config.kernel_config.enable_jit_warmup = False
        super().check_and_update_config(config)
        if os.environ.get("CAUSAL_PROMPT"):  # the fault that the start-up check is there to catch
            config.model_config.hf_config.marker_tokens = 20

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return AttentionBackendEnum.TRITON_ATTN.get_path()
