"""Meshes, hosts, nodes, and the paper's size."""

import functools
import json
import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import jax
import jsonschema
import numpy as np
import plain
import pytest
import yaml
from commands import TESTS, egolap, finish, here, launch, outcome, rows, wait_for
from recording import write_recording

from egolap import plan, wire
from egolap.bench.workloads import SMALL
from egolap.checkpoints import manifest, store
from egolap.cluster.ray_backend import private_environment
from egolap.config.jobs import GrpoConfig, PretrainConfig
from egolap.config.loading import load
from egolap.config.model import ModelConfig
from egolap.data.dataset import Dataset
from egolap.data.observation import ObservationBatch
from egolap.learner import gradients
from egolap.learner.loss import TokenBatch
from egolap.model import tree, trunk, weights
from egolap.pretrain import loss
from egolap.pretrain.examples import Examples
from egolap.runs.records import read_rollouts
from egolap.training import mesh, state

OPS = TESTS.parent / "ops"
V6E_GIB = 32e9 / 2**30


def gradient_average(run, step):
    """Adam's first moment, which is linear in the gradients so far."""
    moments = store.load(manifest.step_folder(run, step) / manifest.STATE, ("adam.mu.",))
    return {name: value for name, value in moments.items() if ".k.bias" not in name}  # zero, apart from rounding


@pytest.mark.slow
def test_eight_devices_then_two_hosts_give_the_one_device_gradients(grpo, unbroken, tmp_path):
    egolap(
        *grpo,
        "--out",
        tmp_path,
        "steps=2",
        "fleet.actors=0",
        "learner.devices=8",
        "learner.fsdp=4",
        "sampler.devices=2",
    )
    plain.assert_close(gradient_average(tmp_path, 2), gradient_average(unbroken(), 2))
    two_hosts = "learner.hosts=2", "learner.devices=1", "learner.fsdp=0", "sampler.devices=1", "fleet.actors=1"
    assert "learner.devices changes from 8 to 1" in egolap(*grpo, "--out", tmp_path, "steps=4", *two_hosts).stderr
    plain.assert_close(gradient_average(tmp_path, 4), gradient_average(unbroken(), 4))
    # Each host took its share of the digest, and of the checksums.
    saved = manifest.find(tmp_path, state=True)
    assert saved.weights_digest == wire.digest(store.load(saved.folder / manifest.WEIGHTS))
    stored = {file.relative_to(saved.folder).as_posix() for file in Path(saved.folder).rglob("*") if file.is_file()}
    assert stored == {*saved.digests, manifest.MANIFEST} and any("process_1" in name for name in stored)


@pytest.mark.slow
def test_two_hosts_with_one_and_three_cameras_give_the_one_process_gradients(sft, tmp_path):
    here(*write_recording(tmp_path / "recording"), "--out", tmp_path / "one")
    (tmp_path / "three").symlink_to(sft / "data")
    (mixture := tmp_path / "mixture.toml").write_text("sets = { one = 1, three = 1 }")
    here("pretrain", "smoke", "--data", mixture, "--out", tmp_path / "sft", "steps=20", "validation.every=0")
    job = [
        "grpo", "smoke", "--init", tmp_path / "sft", "--data", mixture, "steps=2", "fleet.staleness=1",
        "rewards.function=egolap.bench.workloads:arbitrary_cost", "rewards.replace=true", "sampling.max_tokens=40",
    ]  # fmt: skip
    here(*job, "--out", tmp_path / "whole", "fleet.actors=0")
    # So low a limit makes both hosts score step 2 again, with the weights that it was sampled from.
    egolap(*job, "--out", tmp_path / "split", "learner.hosts=2", "loss.mismatch_limit=1e-4")
    groups = read_rollouts(tmp_path / "split").to_pylist()[::8]
    assert any(a["dataset"] != b["dataset"] for a, b in zip(groups[::2], groups[1::2], strict=True))  # one pass
    assert rows(tmp_path / "split")[1]["sampler_mismatch"] > 1e-4
    plain.assert_close(gradient_average(tmp_path / "split", 2), gradient_average(tmp_path / "whole", 2))


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(["microbatches=2", "learner.devices=2"], marks=pytest.mark.slow),
        pytest.param(["learner.hosts=2", "learner.devices=2"], marks=pytest.mark.long),
    ],
)
def test_pretraining_gradients_do_not_depend_on_how_the_batch_is_split(sft, tmp_path, layout):
    job = ["pretrain", "smoke", "--data", sft / "data", "steps=1"]
    here(*job, "--out", tmp_path / "whole")
    egolap(*job, "--out", tmp_path / "split", *layout)
    expected = {name: value for name, value in gradient_average(tmp_path / "whole", 1).items() if value.any()}
    found = gradient_average(tmp_path / "split", 1)
    plain.assert_close({name: found[name] for name in expected}, expected)
    assert outcome(tmp_path / "split")[1][0] == pytest.approx(outcome(tmp_path / "whole")[1][0], rel=1e-4)


NODES = """
import sys
from ray.cluster_utils import Cluster
node = dict(num_cpus=1, object_store_memory=80 << 20, node_ip_address="127.0.0.1")
cluster = Cluster(initialize_head=True, head_node_args=dict(node, include_dashboard=False, resources={"steady": 1}))
first = cluster.add_node(**node, resources={"spot": 1})
print(cluster.address, flush=True)
sys.stdin.readline()
cluster.remove_node(first, allow_graceful=False)
cluster.add_node(**node, resources={"spot": 1})
sys.stdin.readline()
cluster.shutdown()
"""


@pytest.mark.long
def test_a_cluster_loses_a_node_and_gains_another(grpo, unbroken, tmp_path):
    expected, run = outcome(unbroken(1)), tmp_path / "run"
    env = private_environment(tmp_path) | {"PYTHONPATH": str(TESTS)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NODES], env=os.environ | env, **pipes) as cluster:
        settings = ["sampler.resources.spot=1", "learner.resources.steady=1", "fleet.actors=2", "fleet.staleness=1"]
        address = f"cluster.address={cluster.stdout.readline().strip()}"
        driver = launch(*grpo, "--out", run, address, *settings, "rewards.function=test_fleet:slow", env=env)
        wait_for(lambda: rows(run), driver)
        print(file=cluster.stdin, flush=True)
        assert "replacing it" in finish(driver).stderr
    assert outcome(run) == expected


@pytest.mark.long
def test_preparing_on_a_cluster_survives_the_loss_of_a_node(tmp_path):
    command = write_recording(tmp_path / "recording", 400)
    here(*command, "--out", tmp_path / "here")
    env, pipes = private_environment(tmp_path), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NODES], env=os.environ | env, **pipes) as cluster:
        driver = launch(*command, "--out", tmp_path / "there", "--address", cluster.stdout.readline().strip(), env=env)
        wait_for(lambda: any(file.stat().st_size for file in tmp_path.glob(".there.partial/*.jsonl")), driver)
        print(file=cluster.stdin, flush=True)
        finish(driver)
    assert Dataset(tmp_path / "there").digest == Dataset(tmp_path / "here").digest


def abstract_steps(grpo, pretraining, model, devices, prompt=64, text=64):
    """The two training steps and their arguments, as shapes on a mesh."""

    def rows_of(count, *shape, dtype="float32"):
        return jax.ShapeDtypeStruct((count, *shape), dtype, sharding=devices.batch)

    def tensors(layout, dtype):
        return {k: jax.ShapeDtypeStruct(t.shape, dtype, sharding=devices.sharding(t.shape)) for k, t in layout.items()}

    def step(config, accumulate, layout, *batch):
        group = state.ParameterGroup.adamw(layout, config.optimizer)

        def update(before, *batch):
            working = state.cast(before.weights, config.precision)
            total, _ = accumulate(jax.tree.map(jax.numpy.zeros_like, before.weights), working, *batch)
            return state.update(group, before, total, before.updates)[0]

        master, count = tensors(layout, "float32"), jax.ShapeDtypeStruct((), "int32")
        before = state.GroupState(master, jax.eval_shape(group.optimizer.init, master), count)
        shardings = devices.shardings(before)
        before = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), before, shardings)
        return devices.jit(update, donate_argnums=0, out_shardings=shardings), before, *batch

    group = (grpo.sampling.group_size, grpo.sampling.max_tokens)
    rows_, images, side = (
        functools.partial(rows_of, devices.devices.size),
        3 * model.vision.patches,
        model.vision.image_size,
    )
    packed = tree.pack([7], np.ones((1, *group), np.int32), np.ones((1, group[0]), np.int32), grpo.update.chunk_tokens)
    inputs = rows_(images, model.trunk.width, dtype=grpo.precision), rows_(prompt, dtype="int32")
    microbatch = gradients.Microbatch(
        trunk.PrefixInputs(*inputs, rows_(images + prompt, dtype=bool)),
        jax.tree.map(lambda x: rows_(*x.shape[1:], dtype=x.dtype), packed),
        TokenBatch(*[rows_(*group)] * 5),
    )
    rows_ = functools.partial(rows_of, pretraining.batch_size)
    observations = ObservationBatch(
        rows_(3, side, side, 3, dtype="uint8"),
        rows_(3, dtype=bool),
        rows_(prompt, dtype="int32"),
        rows_(prompt, dtype=bool),
    )
    examples = Examples(
        observations, rows_(3, dtype=bool), rows_(2, dtype="uint32"), *[rows_(text, dtype="int32")] * 2,
        rows_(text, dtype=bool), rows_(30, 14), rows_(30, 14), rows_(),
    )  # fmt: skip
    on_policy = jax.ShapeDtypeStruct((), bool, sharding=devices.replicated)
    learn = functools.partial(
        gradients.accumulate, model.trunk, grpo.loss, grpo.sampling.temperature, grpo.learner.remat
    )
    imitate = functools.partial(loss.accumulate, model, pretraining, pretraining.learner.remat)
    return (
        step(grpo, learn, weights.trained_by_grpo(model, 0), {}, microbatch, on_policy),
        step(pretraining, imitate, weights.parameter_specs(model), examples),
    )


def test_paper_size_steps_lower_for_64_tpus_and_are_planned_to_fit():
    devices = mesh.Mesh(jax.sharding.AbstractMesh((1, 64), mesh.AXES, mesh.AXIS_TYPES))
    grpo, pretraining = load(GrpoConfig, "paper", ["learner.hosts=16"]), load(PretrainConfig, "paper")
    for step, *arguments in abstract_steps(grpo, pretraining, ModelConfig(), devices):
        exported = jax.export.export(step, platforms=["tpu"])(*arguments)
        # The weights and Adam's moments, as the lowered program holds them on one device.
        outputs = zip(exported.out_avals, exported.out_shardings_jax(devices.devices), strict=True)
        shares = [(each.size, np.prod(sharding.shard_shape(each.shape))) for each, sharding in outputs]
        whole, on_one = np.sum(shares, axis=0)
        assert whole > 3 * 2.5e9 and on_one < 1.05 * whole / 64
    for job in ("grpo", "pretrain"):
        assert 1 < here("plan", "paper", "--job", job)["learner_gib_per_device"] < V6E_GIB
    assert here("plan", "paper", "learner.remat=false", "--job", "pretrain")["learner_gib_per_device"] > V6E_GIB


@pytest.mark.long
def test_plan_agrees_with_the_compiler():
    grpo = GrpoConfig(precision="float32", sampling={"max_tokens": 48})
    pretraining, shape = PretrainConfig(precision="float32", batch_size=4), plan.SampleSize(3, 64, 64)
    planned = plan.plan_grpo(grpo, SMALL, shape), plan.plan_pretraining(pretraining, SMALL, shape)
    steps = abstract_steps(grpo, pretraining, SMALL, mesh.Mesh.create("learner", grpo.learner))
    for (step, *arguments), expected in zip(steps, planned, strict=True):
        compiled = step.lower(*arguments).compile()
        memory = compiled.memory_analysis()
        used = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / plan.GIB
        print(f"planned {expected['learner_gib_per_device']:.2f} GiB, compiled {used:.2f} GiB")
        assert expected["learner_gib_per_device"] == pytest.approx(used, rel=0.35)
    assert expected["tflop_per_step"] == pytest.approx(compiled.cost_analysis()["flops"] / 1e12, rel=0.1)


def test_launch_files_are_valid():
    schema = Path(find_spec("ray").origin).parent / "autoscaler/ray-schema.json"
    jsonschema.validate(yaml.safe_load((OPS / "cluster.yaml").read_text()), json.loads(schema.read_text()))
    job = yaml.safe_load((OPS / "rayjob.yaml").read_text())["spec"]
    _, _, preset, *arguments = shlex.split(job["entrypoint"])
    config = load(GrpoConfig, preset, [argument for argument in arguments if "=" in argument])
    learner, samplers = job["rayClusterSpec"]["workerGroupSpecs"]
    chips = learner["template"]["spec"]["containers"][0]["resources"]["limits"]["google.com/tpu"]
    assert (learner["numOfHosts"], int(chips)) == (config.learner.hosts, config.learner.devices)
    assert samplers["maxReplicas"] == config.fleet.actors
