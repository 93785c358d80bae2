"""Single roles, each on a small and a large input."""

import functools
import itertools
import shutil
from collections.abc import Iterable
from typing import Any

import jax
import ml_dtypes
import numpy as np
from scipy.spatial.transform import Rotation

from egolap import files, plan, wire
from egolap.actors.requests import RolloutRequest, SamplerSettings
from egolap.actors.sampler import Sampler
from egolap.bench import timing, workloads
from egolap.checkpoints import manifest, store
from egolap.config.base import Settings
from egolap.config.grpo import RewardConfig
from egolap.config.jobs import CheckpointConfig
from egolap.config.model import Conventions
from egolap.language import grammar
from egolap.language.tokens import Tokenizer, fit_tokenizer
from egolap.model import weights
from egolap.rewards.service import RewardService
from egolap.rollouts import Completions, Target
from egolap.training import sync

SMALL = workloads.WORKLOADS["bench-small"]
MILLIONS = {"small": 1, "large": 256}  # of weights


def sampling(repeats: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Times one rollout request: encoding the images, sampling, and scoring under the reference."""
    results: dict[str, Any] = {}
    with timing.scratch() as scratch:
        data = workloads.make_set(SMALL, 8, scratch / "set")
        processor = workloads.make_checkpoint(SMALL, data, scratch / "start").processor(data)
        for size in (1, 8):
            config = workloads.configure(SMALL, 1, [*overrides, f"sampling.batch={size}"])
            counts = processor.token_counts(data.train)
            settings = SamplerSettings(
                start=str(scratch / "start"),
                robots=processor.robots,
                prompt_length=counts.padded_prompt,
                sampling=config.sampling,
                precision=config.precision,
                hardware=config.sampler,
                scoring=config.update,
            )
            observations = [data.train[index].observation for index in range(size)]
            request = RolloutRequest(step=1, indices=list(range(size)), observations=observations)
            seconds = timing.seconds(functools.partial(Sampler(settings).rollout, request), repeats)
            tokens = config.sampling.group_size * config.sampling.limit
            flops = plan.grpo_flops(SMALL.model, plan.SampleSize(SMALL.cameras, counts.prompt, tokens))
            results[f"unit_of_{size}"] = {
                "seconds_per_observation": seconds / size,
                "gflops": size * (flops["sample"] + flops["reference"]) / seconds / 1e9,
            }
    return results | {"matmul_gflops": timing.matmul_gflops(config.precision)}


def reward(repeats: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Times scoring distinct two-arm completions, from token ids to advantages.

    The baseline is a SciPy loop, which is given their parsed motions.
    """
    config, conventions, rng = timing.options(RewardConfig, overrides), Conventions(), np.random.default_rng(0)
    fitted = fit_tokenizer([], conventions, 1024)
    tokenizer = Tokenizer(fitted, conventions)
    service = RewardService(config, fitted, conventions, False)
    results = {}
    for groups in (1, 32, 512):
        motions = rng.normal(0, [6, 6, 6, 20, 20, 20, 1], (groups, 65, 2, 7))
        texts = [[grammar.write(motion, [True, True], conventions) for motion in group] for group in motions]
        targets = [Target(action=group[0], grippers=[True, True]) for group in texts]
        samples = [_samples([tokenizer.target(text)[0][1:] for text in group[1:]]) for group in texts]
        seconds = timing.seconds(functools.partial(service.score, targets, samples), 3 * repeats)
        results[f"completions_{64 * groups}"] = {"ms": 1000 * seconds}
        if groups == 32:
            loop = timing.seconds(functools.partial(_scipy_loop, motions), repeats)
            results["completions_2048"] |= {"scipy_loop_ms": 1000 * loop, "times_faster": loop / seconds}
    return results


def weight_sync(repeats: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Times encoding and decoding a weight update, for bfloat16 weights after a step of 1e-6."""
    timing.options(Settings, overrides)
    results = {}
    for name, millions in MILLIONS.items():
        master = _random_weights(millions)
        old, new = (
            sync.Version(
                step,
                {key: (w + step * 1e-6 * np.sign(w[::-1])).astype(ml_dtypes.bfloat16) for key, w in master.items()},
            )
            for step in (0, 1)
        )
        update = sync.encode(new, old)
        results[name] = {
            "mib": sum(each.nbytes for each in new.tensors.values()) / 2**20,
            "delta_mib": sum(each.nbytes for each in update.tensors.values()) / 2**20,
            "send_seconds": timing.seconds(functools.partial(sync.encode, new, old), repeats, 0),
            "receive_seconds": timing.seconds(functools.partial(sync.decode, update, old), repeats, 0),
        }
    return results


def checkpoint(repeats: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Times how long a save blocks training, how long it takes in all, and verifying and loading it again."""
    config, results = timing.options(CheckpointConfig, overrides), {}
    with timing.scratch() as scratch:
        metadata = workloads.make_checkpoint(SMALL, workloads.make_set(SMALL, 2, scratch / "set"), scratch / "start")
        for name, millions in MILLIONS.items():
            tensors, run = jax.device_put(_random_weights(millions)), files.path(scratch / name)
            saver = store.Saver(run, config, metadata)
            steps = itertools.count(1)
            blocking, total = [], []
            for _ in range(repeats):
                blocking.append(
                    timing.seconds(functools.partial(saver.save, next(steps), wire.digest({}), tensors, {}), 1, 0)
                )
                total.append(blocking[-1] + timing.seconds(saver.wait, 1, 0))
            results[name] = {
                "mib": sum(each.nbytes for each in tensors.values()) / 2**20,
                "blocking_seconds": np.median(blocking),
                "save_seconds": np.median(total),
                "resume_seconds": timing.seconds(functools.partial(_restore, run), repeats, 0),
            }
            shutil.rmtree(run)
    return results


def _restore(run: files.PathLike) -> None:
    store.load(manifest.find(run, state=True).folder / manifest.WEIGHTS)


def _random_weights(millions: int) -> weights.HostWeights:
    return weights.initialise(
        {f"w{i}": weights.ParameterSpec((1000, 1000 * millions // 16), 0.02) for i in range(16)}, 0
    )


def _samples(rows: list[list[int]]) -> Completions:
    tokens, lengths = np.array([row + [0] * (40 - len(row)) for row in rows]), np.array(list(map(len, rows)))
    return Completions(tokens=tokens, lengths=lengths, finished=lengths > 0)


def _scipy_loop(motions: np.ndarray) -> list[float]:
    def cost(ours: np.ndarray, theirs: np.ndarray) -> float:
        first, second = (Rotation.from_euler("xyz", x[:, 3:6], degrees=True) for x in (ours, theirs))
        return (
            np.sum((ours - theirs)[:, :3] ** 2) / 4 + np.sum(np.degrees((second.inv() * first).magnitude()) ** 2) / 100
        )

    return [cost(motion, group[0]) for group in motions for motion in group[1:]]
