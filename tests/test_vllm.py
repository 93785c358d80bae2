"""The official vLLM wheel samples for real jobs, from its own environment."""

import numpy as np
import pytest
from commands import TESTS, egolap, rows
from recording import write_recording

from egolap.runs.records import read_rollouts

pytestmark = pytest.mark.peers
ON_CPU = {
    "PYTHONPATH": f"{TESTS}:{TESTS / 'vllm_on_cpu'}",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}
# Short completions, since every kernel is interpreted. A cost of their text keeps the advantages from being zero.
JOB = [
    "sampling.backend=vllm", "sampling.cache_gib=0.05", "sampling.group_size=3", "sampling.batch=2", "observations=2",
    "rewards.function=egolap.bench.workloads:arbitrary_cost", "rewards.replace=true", "optimizer.learning_rate=0.01",
]  # fmt: skip


@pytest.fixture
def job(peer, tmp_path):
    def run(init, *settings, env=None, status=0):
        command = ["grpo", "smoke", "--init", init, "--data", init / "data", "--out", tmp_path / "rl", *JOB, *settings]
        return egolap(*command, f"sampler.python={peer('vllm')}", env=ON_CPU | (env or {}), status=status)

    return run


def assert_exact(run, steps):
    log, rollouts = rows(run), read_rollouts(run).to_pandas()
    assert [row["step"] for row in log] == list(range(1, steps + 1))
    assert all(0 < row["sampler_mismatch"] < 1e-5 for row in log), log
    gaps = (rollouts.sampler_logprob - rollouts.reference_logprob).abs().groupby(rollouts.step).max()
    assert gaps[1] < 1e-4 and (gaps[1:] > 0.01).all()  # the weights did move, and vLLM followed
    assert rollouts.completion.nunique() > steps
    return rollouts


def test_three_cameras_before_and_after_an_update_and_a_resume(job, sft, tmp_path):
    settings = ["sampling.temperature=1.5", "sampling.max_tokens=5", "sampling.ignore_eos=true"]
    job(sft, *settings, "steps=2")
    job(sft, *settings, "steps=3")
    assert_exact(tmp_path / "rl", 3)


@pytest.mark.long
def test_one_camera_with_adapters_and_no_marker_until_eos(job, tmp_path):
    egolap(*write_recording(tmp_path / "recording"), "--out", tmp_path / "set")
    blank = ['conventions.action_marker=""', 'conventions.reason_marker=""']
    egolap("pretrain", "smoke", "--data", tmp_path / "set", "--out", tmp_path / "sft", "steps=30", *blank)
    (tmp_path / "sft/data").symlink_to(tmp_path / "set")
    job(tmp_path / "sft", "sampling.temperature=0.8", "sampling.max_tokens=14", "lora.rank=2", "steps=2")
    lengths = assert_exact(tmp_path / "rl", 2).tokens.map(len)
    assert np.min(lengths) < 14


def test_an_engine_that_disagrees_is_refused(job, sft, tmp_path):
    short = ["sampling.max_tokens=3", "sampling.ignore_eos=true"]
    assert "differ from the learner's" in job(sft, *short, env={"CAUSAL_PROMPT": "1"}, status=1).stderr
    assert not rows(tmp_path / "rl")
