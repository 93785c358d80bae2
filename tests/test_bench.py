import json

import pytest
from commands import egolap, here

from egolap import plan
from egolap.bench.workloads import SMALL


def test_needed_flops_of_bench_small():
    """By hand: 9.0 M multiplying weights for each of 3,072 tokens, and 5.2 M for each of 830, plus attention."""
    forward = 3072 * (2 * 8_978_432 + 16 * 256 * 830) + 830 * (2 * 5_177_344 + 12 * 256 * 830)
    assert plan.grpo_flops(SMALL, plan.SampleSize(3, 62, 64 * 48))["learn"] == 3 * forward


@pytest.mark.long
def test_bench_small_is_the_stated_workload():
    result = here("bench", "bench-small", "--observations", 1, "--updates", 1, "sampling.group_size=4")
    assert (result["prompt_tokens"], result["completion_tokens"], result["distinct_completions"]) == (62, 48, 4)
    phases = sum(result[f"{phase}_seconds"] for phase in ("wait", "reward", "learn"))
    assert 0.5 * result["seconds_per_update"] < phases <= result["seconds_per_update"]
    needed = sum(plan.grpo_flops(SMALL, plan.SampleSize(3, 62, 4 * 48)).values())
    assert result["gflops"] * result["seconds_per_observation"] == pytest.approx(needed / 1e9)


@pytest.mark.long
def test_bfloat16_is_checked_against_float32():
    job = ["bench", "one-camera", "--observations", 1, "--updates", 1, "sampling.group_size=2", "precision=bfloat16"]
    result = here(*job, "learner.attention=fused")
    assert 0 < result["bfloat16_gap_plain"] < 0.02 and 0 < result["bfloat16_gap_fused"] < 0.02


@pytest.mark.long
def test_one_of_four_hosts_reads_back_only_its_quarter_of_a_save():
    result = json.loads(egolap("bench", "save", "layers=1", "--json").stdout)
    assert result["first_host_read_gib"] == pytest.approx(result["written_gib"] / 4, rel=0.1)


@pytest.mark.long
def test_completions_are_distinct_at_the_papers_width():
    small = ["--observations", 1, "--updates", 1, "sampling.group_size=3", "sampling.max_tokens=4"]
    result = json.loads(egolap("bench", "two-layers", *small, "update.chunk_tokens=12", "--json").stdout)
    assert result["distinct_completions"] == 3
