"""What accelerators and their schedulers are documented to do, each as a fake. No test declares a TPU to Ray."""

import errno
import itertools
import os
import re
import sys
import time
import types

import jax
import numpy as np
import pytest
import yaml
from commands import TESTS, egolap, here
from test_conversion import released  # noqa: F401

from egolap import process
from egolap.actors.requests import SamplerSettings
from egolap.actors.vllm.engine import Engine
from egolap.cluster import ray_backend, slices
from egolap.cluster.workers import WorkerLostError
from egolap.config.grpo import SamplingConfig
from egolap.config.hardware import ClusterConfig, LearnerConfig, RoleConfig
from egolap.config.jobs import PretrainConfig
from egolap.config.loading import load
from egolap.config.model import ModelConfig
from egolap.data.observation import ObservationBatch
from egolap.errors import DeviceError, JobError, UserError
from egolap.model import expert, fused, tree, trunk, vision, weights
from egolap.training import mesh

OPS = TESTS.parent / "ops"
GIB = 2**30


def test_the_image_finds_the_driver_where_gke_mounts_it():
    lines = re.findall(r"^ENV (.*)", (OPS / "Dockerfile").read_text(), re.MULTILINE)
    environment = dict(each.split("=", 1) for line in lines for each in line.split())
    assert "/usr/local/nvidia/lib64" in environment["LD_LIBRARY_PATH"].split(":")
    assert environment["PATH"].split(":") == ["/usr/local/nvidia/bin", "$PATH"]


def test_the_ray_job_starts_with_few_gpus_and_leaves_time_to_save_and_to_read_logs():
    job = yaml.safe_load((OPS / "rayjob.yaml").read_text())["spec"]
    cluster = job["rayClusterSpec"]
    learner, samplers = cluster["workerGroupSpecs"]
    # KubeRay submits the job once every group's `replicas` are ready, and only its autoscaler adds more.
    assert (learner["replicas"], samplers["replicas"], cluster["enableInTreeAutoscaling"]) == (1, 0, True)
    (wait,) = cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["env"]
    assert wait["name"] == "RAY_JOB_STOP_WAIT_TIME_S" and int(wait["value"]) >= 300
    assert job["ttlSecondsAfterFinished"] > 0


def slice_nodes(name, topology, hosts, chips=4, alive=True):
    labels = {"ray.io/tpu-slice-name": name, "ray.io/tpu-topology": topology}
    return [{"Alive": alive, "Labels": labels, "Resources": {"TPU": float(chips), name: 1.0}}] * hosts


HEAD = [{"Alive": True, "Labels": {}, "Resources": {"CPU": 16.0}}]


def placed(nodes, role):
    """The slices on which Ray's rules for labels let the role's workers start."""
    labels = slices.selector("role", role, slices.find(nodes, role.resources))
    if labels is None:
        return None
    names = {node["Labels"][slices.NAME] for node in nodes if node["Alive"] and node["Labels"]}
    if not labels:
        return names
    (value,) = labels.values()
    return names & set(value.removeprefix("in(").removesuffix(")").split(","))


def test_learner_hosts_get_one_whole_slice():
    learner = LearnerConfig(device="tpu", hosts=8, devices=4)
    large, first, second = slice_nodes("a", "8x8", 16), slice_nodes("b", "4x8", 8), slice_nodes("c", "4x8", 8)
    assert placed(HEAD + large + first + second, learner) == {"b"}
    assert placed(first + second, learner.model_copy(update={"resources": {"c": 1}})) == {"c"}
    assert placed(slice_nodes("b", "4x8", 8, alive=False) + second, learner) == {"c"}
    assert placed(HEAD, learner) is None
    assert placed(large[:8], learner) is None  # half of a slice has the right counts, and would hang
    with pytest.raises(UserError, match=r"8 hosts × 4 chips, and the cluster has a \(16 × 4\)"):
        placed(large, learner)
    with pytest.raises(UserError, match="8 hosts × 1 chips"):
        placed(first, LearnerConfig(device="tpu", hosts=8))


def test_a_sampler_takes_a_whole_host_only_if_that_is_a_whole_slice():
    shared, own = slice_nodes("a", "4x8", 8), slice_nodes("b", "2x2", 1) + slice_nodes("c", "2x4", 1, chips=8)
    assert placed(shared + own, RoleConfig(device="tpu", devices=4)) == {"b", "c"}
    assert placed(shared, RoleConfig(device="tpu")) == {"a"}
    with pytest.raises(UserError, match="1 hosts × 4 chips"):
        placed(shared, RoleConfig(device="tpu", devices=4))


def test_workers_are_spawned_with_their_slices_label_once_it_is_whole(monkeypatch):
    from ray._private.label_utils import validate_label_selector

    growing = (slice_nodes("b", "4x8", hosts) for hosts in itertools.chain([0, 5], itertools.repeat(8)))
    asked = {}
    actor = types.SimpleNamespace(remote=lambda *_: None)
    options = types.SimpleNamespace(options=lambda **given: asked.update(given) or actor)
    monkeypatch.setattr(ray_backend, "_actor_class", lambda: options)
    monkeypatch.setattr(ray_backend, "POLL_SECONDS", 0)
    monkeypatch.setattr(ray_backend.RayBackend, "nodes", lambda _: next(growing))
    learner = LearnerConfig(device="tpu", hosts=8, devices=4)
    ray_backend.RayBackend(ClusterConfig()).spawn("learner 0", learner)
    assert asked["label_selector"] == {"ray.io/tpu-slice-name": "b"}
    several = slices.selector("actor", RoleConfig(devices=4), slices.find(slice_nodes("b", "2x2", 1) + HEAD))
    assert validate_label_selector(several) is None

    growing = itertools.repeat(slice_nodes("b", "4x8", 7))
    with pytest.raises(JobError, match=r"b \(7 × 4, of 32 chips\)"):
        ray_backend.RayBackend(ClusterConfig(start_seconds=0.01)).spawn("learner 0", learner)


def test_a_tpu_worker_waits_until_the_kernel_has_freed_its_chips(monkeypatch):
    from ray._private.accelerators import tpu

    free_at = time.monotonic() + 0.3
    monkeypatch.setattr(tpu, "get_current_process_tpu_vfio_devices", lambda _: ["/dev/vfio/0"])
    monkeypatch.setattr(tpu, "_vfio_group_busy", lambda _: time.monotonic() < free_at)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # so that it is put back
    ray_backend.RayActor("learner 0", {"JAX_PLATFORMS": ray_backend.JAX_PLATFORMS["tpu"]})
    assert time.monotonic() >= free_at


def test_a_device_that_will_not_open_keeps_its_message_and_is_tried_again_on_ray(monkeypatch):
    def busy(*_):
        raise RuntimeError(f"Unable to initialize backend 'tpu': open(/dev/vfio/0): {os.strerror(errno.EBUSY)}")

    monkeypatch.setattr(jax, "local_devices", busy)
    with pytest.raises(DeviceError, match="resource busy") as raised:
        mesh.Mesh.create("learner", RoleConfig(device="tpu"))
    seen = ray_backend.RayWorker._classify(types.SimpleNamespace(name="learner 0"), raised.value)
    assert isinstance(seen, WorkerLostError) and "resource busy" in str(seen)


class Chip:
    platform, device_kind, core_on_chip, slice_index = "tpu", "TPU v6 lite", 0, 0

    def __init__(self, number, columns):
        self.id, self.process_index, self.coords = number, number // 4, (number // columns, number % columns, 0)


@pytest.mark.parametrize("rows", [4, 8])
def test_every_fsdp_size_makes_a_mesh_of_a_v6e_slice(monkeypatch, rows):
    chips = [Chip(number, 8) for number in range(rows * 8)]
    monkeypatch.setattr(jax, "local_devices", lambda host, _: chips[4 * host : 4 * host + 4])
    monkeypatch.setattr(jax.sharding, "Mesh", lambda grid, *_: grid)
    monkeypatch.setattr(mesh, "reserve_cpu_devices", lambda _: None)
    monkeypatch.setattr(mesh.Mesh, "__init__", lambda self, grid, _: setattr(self, "devices", grid))
    for fsdp in (1, 2, 4, 8, 16, 32):
        grid = mesh.Mesh.create("learner", RoleConfig(device="tpu", devices=4), fsdp, len(chips) // 4).devices
        assert grid.shape[1] == fsdp and sorted(chip.id for chip in grid.flat) == list(range(len(chips)))


@pytest.mark.parametrize("total_gib", [24, 80])
def test_vllm_starts_on_a_gpu_of_which_jax_holds_a_third(monkeypatch, total_gib):
    def llm(_, gpu_memory_utilization=0.92, **options):
        if total_gib * 2 / 3 < total_gib * gpu_memory_utilization:
            raise ValueError("Free memory on device is less than desired GPU memory utilization")
        return options

    registry = types.SimpleNamespace(register_model=lambda *_: None)
    platform = types.SimpleNamespace(current_platform=types.SimpleNamespace(device_type="cuda"))
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(LLM=llm, ModelRegistry=registry))
    monkeypatch.setitem(sys.modules, "vllm.platforms", platform)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    settings = SamplerSettings(start="", robots={}, prompt_length=8, sampling=SamplingConfig(), precision="bfloat16")
    assert Engine(settings, ModelConfig(), [5])._llm["kv_cache_memory_bytes"] == 8 * GIB


def test_importing_a_base_opens_no_accelerator(released, tmp_path):  # noqa: F811
    """With this platform alone, and no such device, JAX raises as soon as anything starts its back ends."""
    program = "import sys; from egolap.conversion.convert import imported; print(imported(sys.argv[1]))"
    env = {"JAX_PLATFORMS": "cuda", "XDG_CACHE_HOME": str(tmp_path)}
    imported = egolap(released[0], program=("-c", program), env=env).stdout.strip()
    egolap("export", imported, "--out", tmp_path / "out", env=env)
    assert list(tmp_path.glob("out/*.safetensors"))


def test_float32_is_multiplied_as_float32_on_a_tpu():
    """Every matmul must state its precision, forward and backward, in a model that has every part."""
    model = load(PretrainConfig, "cr5").model
    specs = weights.parameter_specs(model) | weights.trained_by_grpo(model, 2)
    side, ids = model.vision.image_size, np.ones((1, 4), np.int32)
    state = np.zeros((1, specs["vision.state.kernel"].shape[0]), np.float32)
    batch = ObservationBatch(np.zeros((1, 1, side, side, 3), np.uint8), ids[:, :1] > 0, ids, ids > 0, state, ids)
    packed = jax.tree.map(jax.numpy.asarray, tree.pack([3], ids[None], np.array([[4]]), 8))
    chunk = jax.numpy.zeros((1, *model.expert.chunk))

    def loss(tensors):
        prefix = trunk.encode_prefix(model.trunk, tensors, vision.observe(model.vision, tensors, *batch))
        text = tree.score_chunk(model.trunk, tensors, prefix, packed.chunk(jax.numpy.int32(0)), packed.tokens, 1.0)
        return text.sum() + expert.flow_loss(model, tensors, prefix, chunk, chunk, jax.numpy.ones(1)).sum()

    shapes = {name: jax.ShapeDtypeStruct(spec.shape, "float32") for name, spec in specs.items()}
    text = jax.jit(jax.grad(loss)).trace(shapes).lower(lowering_platforms=("tpu",)).as_text()
    lines = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(lines) > 50 and all("HIGHEST" in line for line in lines)


def test_bfloat16_stays_bfloat16_on_a_cpu_that_has_it(monkeypatch):
    from egolap.model.layers import linear

    def operands(has_bfloat16):
        def loss(kernel, x):
            return jax.nn.logsumexp(trunk.logits(kernel, linear({"a.kernel": kernel}, "a", x)))

        monkeypatch.setattr(process, "cpu_has_bfloat16", lambda: has_bfloat16)
        jax.clear_caches()
        shapes = (jax.ShapeDtypeStruct((rows, 256), "bfloat16") for rows in (256, 384))
        text = mesh.Mesh.create("learner", RoleConfig()).jit(jax.grad(loss, (0, 1))).lower(*shapes).compile().as_text()
        kinds = dict(re.findall(r"%(\S+) = (\w+)\[", text))
        return [kinds[name] for name in re.findall(r" dot\(%(\S+),", text)]

    assert (operands(True), operands(False)) == (["bf16"] * 6, ["f32"] * 6)
    jax.clear_caches()


@pytest.mark.parametrize(
    ("given", "flags", "fraction"),
    [
        ({}, "--xla_gpu_deterministic_ops=true", "0.9"),
        ({"XLA_FLAGS": "--xla_dump_to=x"}, "--xla_dump_to=x --xla_gpu_deterministic_ops=true", "0.9"),
        ({"XLA_FLAGS": "--xla_gpu_deterministic_ops=false"}, "--xla_gpu_deterministic_ops=false", "0.9"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, "--xla_gpu_deterministic_ops=true", "0.5"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, "--xla_gpu_deterministic_ops=true", "0.5"),
    ],
)
def test_a_users_own_flags_and_memory_fraction_join_the_defaults(monkeypatch, given, flags, fraction):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    monkeypatch.setattr(os, "environ", dict(given))
    for _ in range(2):  # as a driver and then its worker do
        os.environ.update(process.environment())
    assert os.environ["XLA_FLAGS"] == flags
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == float(fraction)


def test_the_papers_model_is_planned_to_fit_what_jax_takes_of_one_80_gb_gpu():
    one_gpu = ["learner.hosts=1", "learner.devices=1", "learner.remat=false", "cluster.address=", "fleet.actors=0"]
    planned = here("plan", "paper", *one_gpu)["shared_gib_per_device"]
    assert planned < 79 * float(process.environment()["XLA_PYTHON_CLIENT_MEM_FRACTION"])


def test_fused_attention_on_a_gpu_before_hopper_names_the_cure(monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_100)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda wanted: float(wanted) <= 8.0)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)
    queries, keys = jax.numpy.zeros((1, 1, 8, 8, 256), "bfloat16"), jax.numpy.zeros((1, 1, 8, 256), "bfloat16")
    with pytest.raises(UserError, match=r"head dim must be <= 128.*attention=plain"):
        fused.attend(queries, None, None, (keys, keys), None)
