"""What vLLM is given to load. `test_vllm.py` runs the engine itself."""

import ml_dtypes
import numpy as np

from egolap.actors.requests import SamplerSettings
from egolap.actors.vllm import engine, sampler
from egolap.checkpoints import manifest, store
from egolap.config.grpo import SamplingConfig
from egolap.training import sync


def test_adapters_too_small_for_bfloat16_still_reach_the_engine(sft, monkeypatch):
    loaded = {}

    class Recorder:
        def __init__(self, *_):
            self.load = loaded.update

    monkeypatch.setattr(sampler, "Engine", Recorder)
    monkeypatch.setattr(sampler.VllmSampler, "_check_parity", lambda self: None)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    start = manifest.find(sft).folder
    settings = SamplerSettings(
        start=str(start), robots={}, prompt_length=8, sampling=SamplingConfig(), precision="bfloat16", lora_rank=1
    )
    kernel = store.load(start / manifest.WEIGHTS, dtype="bfloat16")["trunk.0.up.kernel"]
    adapters = {
        "trunk.0.up.lora_a": np.full((kernel.shape[0], 1), 2**-8, ml_dtypes.bfloat16),
        "trunk.0.up.lora_b": np.full((1, kernel.shape[1]), 2**-8, ml_dtypes.bfloat16),
    }
    sampler.VllmSampler(settings).load(sync.encode(sync.Version(1, adapters)))
    held = np.asarray(loaded["trunk.0.up.kernel"]).astype(engine.engine_dtype(settings))
    np.testing.assert_allclose(held.astype(float) - kernel.astype(float), 2**-16, rtol=0.02)
