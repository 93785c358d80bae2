"""Whole GRPO runs, replayed from their rollouts by the plain method in torch."""

import collections
import copy
import dataclasses

import numpy as np
import plain
import pytest
import torch
from commands import here, outcome, rows

from egolap.actors.sampler import Sampler
from egolap.checkpoints import manifest, store
from egolap.data.mixture import Mixture
from egolap.errors import JobError
from egolap.runs.records import read_rollouts

STEPS, RATE, WARMUP = 3, 0.3, 2
# With so large an epsilon, Adam does not blow up the rounding errors of small gradients.
ADAM = {"betas": (0.9, 0.95), "eps": 1.0, "weight_decay": 0.0}
JOB = [
    f"steps={STEPS}", "fleet.actors=0", "sampling.group_size=4", "rewards.replace=true",
    "rewards.function=egolap.bench.workloads:arbitrary_cost", f"optimizer.learning_rate={RATE}",
    f"optimizer.warmup_steps={WARMUP}", "optimizer.epsilon=1", "optimizer.weight_decay=0",
]  # fmt: skip


def weights_of(location):
    return store.load(manifest.find(location).folder / manifest.WEIGHTS)


def completions_by_step(sft, run):
    """For each step, its completions in order: the arguments of `plain.logprobs`, and the advantage."""
    metadata, data = manifest.find(sft).metadata, Mixture(sft / "data")
    processor, windows = metadata.processor(data), {(window.episode, window.frame): window for window in data.train}
    marker, steps = processor.tokenizer.marker("action"), collections.defaultdict(list)
    for row in read_rollouts(run).to_pylist():
        seen = processor.observation(windows[row["episode"], row["frame"]])
        arguments = processor.pixels(seen), processor.prompt(seen), marker, row["tokens"]
        steps[row["step"]].append((arguments, row["advantage"]))
    return steps


def replay(sft, run, staleness, minibatches, passes, cap):
    """The trunk's weights after the run's steps."""
    start = weights_of(sft)
    names = [name for name in start if name.startswith("trunk.")]
    network = plain.network(start, manifest.find(sft).metadata.model)
    trained = [network.get_parameter(plain.their_name(name)) for name in names]
    adamw, history = torch.optim.AdamW(trained, **ADAM), []
    for step, completions in completions_by_step(sft, run).items():
        history.append(copy.deepcopy(network).requires_grad_(False))
        adamw.param_groups[0]["lr"] = RATE * min(1, step / WARMUP)
        size = len(completions) // minibatches
        for first in list(range(0, len(completions), size)) * passes:
            losses = []
            for text, advantage in completions[first : first + size]:
                sampler = plain.logprobs(history[max(0, step - 1 - staleness)], *text)
                old = plain.logprobs(history[-1], *text) if cap else sampler
                weight = (old - sampler).exp().clamp(max=cap) if cap else 1
                new, reference = plain.logprobs(network, *text), plain.logprobs(history[0], *text)
                losses.append(plain.grpo_loss(new, old, reference, advantage, weight))
            network.zero_grad()
            torch.stack(losses).mean().backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            adamw.step()
    found = {name: value.detach().numpy() for name, value in zip(names, trained, strict=True)}
    return {name: value.T if name.endswith(".kernel") else value for name, value in found.items()}


@pytest.mark.parametrize(
    ("staleness", "minibatches", "passes", "cap"),
    [
        (1, 2, 1, 0),
        pytest.param(1, 2, 1, 1.1, marks=pytest.mark.slow),
        pytest.param(0, 1, 2, 0, marks=pytest.mark.slow),
        pytest.param(2, 1, 2, 1.1, marks=pytest.mark.long),
    ],
)
def test_a_run_equals_its_replay(sft, grpo, tmp_path, staleness, minibatches, passes, cap):
    settings = [f"fleet.staleness={staleness}", f"update.minibatches={minibatches}", f"update.passes={passes}"]
    here(*grpo, "--out", tmp_path, *JOB, *settings, f"loss.mismatch_cap={cap}")
    assert max(row["clipped_tokens"] for row in rows(tmp_path)) > 0  # so the choice of old log-probs matters
    start, found = weights_of(sft), weights_of(tmp_path)
    expected = replay(sft, tmp_path, staleness, minibatches, passes, cap)
    plain.assert_close(
        {name: found[name] - start[name] for name in expected},
        {name: expected[name] - start[name] for name in expected},
        tolerance=1e-3,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "rates"), [("steps", [0.25, 0.5, 0.75]), ("updates", [0.375, 0.875, 1])])
def test_warm_up_counts_the_unit_that_is_asked_for(grpo, tmp_path, unit, rates):
    schedule = [f"optimizer.schedule_unit={unit}", "optimizer.warmup_steps=4", "optimizer.learning_rate=1e-3"]
    here(*grpo, "--out", tmp_path, "steps=3", "fleet.actors=0", "update.passes=2", *schedule)
    assert [1e3 * row["learning_rate"] for row in rows(tmp_path)] == pytest.approx(rates)


@pytest.mark.parametrize("staleness", [1, *(pytest.param(each, marks=pytest.mark.slow) for each in (0, 3))])
def test_a_sampler_that_goes_wrong_at_step_3_stops_the_run_there(grpo, tmp_path, monkeypatch, staleness):
    rollout = Sampler.rollout

    def wrong_from_step_3(self, request):
        error = np.float32(request.step >= 3)
        groups = rollout(self, request)
        return [dataclasses.replace(each, sampler_logprobs=each.sampler_logprobs - error) for each in groups]

    monkeypatch.setattr(Sampler, "rollout", wrong_from_step_3)
    with pytest.raises(JobError, match=r"step 3: .* log-probs differ by 1 at equal weights.* not applied"):
        here(*grpo, "--out", tmp_path, "fleet.actors=0", f"fleet.staleness={staleness}")
    assert [row["step"] for row in rows(tmp_path)] == [1, 2]


@pytest.mark.slow
def test_staleness_alone_never_trips_the_guard_and_the_check_changes_nothing(grpo, unbroken, tmp_path):
    here(*grpo, "--out", tmp_path, "fleet.actors=0", "fleet.staleness=1", "loss.mismatch_limit=1e-4")
    assert min(row["sampler_mismatch"] for row in rows(tmp_path)[1:]) > 1e-4
    assert outcome(tmp_path) == outcome(unbroken(1))
