import runpy
import subprocess
import sys
import tomllib

import pytest
from commands import TESTS, egolap, here

from egolap.config import loading
from egolap.config.jobs import GrpoConfig, PretrainConfig
from egolap.errors import UserError


@pytest.mark.parametrize("preset", sorted(file.stem for file in loading.PRESETS.glob("*.toml")))
@pytest.mark.parametrize("schema", [PretrainConfig, GrpoConfig])
def test_presets_load_and_survive_json(preset, schema):
    config = loading.load(schema, preset)
    assert schema.model_validate_json(config.model_dump_json()) == config


def test_later_sources_win(tmp_path):
    file = tmp_path / "my settings.toml"
    text = 'extends = "smoke"\r\nseed = 3\r\nsteps = 5\r\n[grpo]\r\nsteps = 7\r\nsampling.temperature = 0.5\r\n'
    file.write_text(text, encoding="utf-8-sig")
    config = loading.load(
        GrpoConfig, file, ["seed=4", "optimizer.learning_rate=1e-5", "data=2024", "learner.remat=true"]
    )
    assert (config.steps, config.seed, config.sampling.temperature, config.sampling.group_size) == (7, 4, 0.5, 8)
    assert (config.optimizer.learning_rate, config.data, config.learner.remat) == (1e-5, "2024", True)
    assert loading.load(PretrainConfig, file).steps == 5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("fleet.actor=2", "unknown key 'fleet.actor'; did you mean 'fleet.actors'"),
        ("samplng.mode=action", "did you mean 'sampling.mode'"),
        ("steps=-1", "steps: .*greater than 0"),
        ("steps=many", "steps: .*integer"),
        ("sampling.mode=both", "'action' or 'reasoning'"),
        ("sampling.temperature=nan", "finite"),
        ("update.minibatches=3", "multiple of update.minibatches"),
        ("steps", "write key=value"),
    ],
)
def test_mistakes_name_the_key(override, message):
    with pytest.raises(UserError, match=message):
        loading.load(GrpoConfig, "smoke", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"steps = ", "not valid TOML"), (b'extends = "a.toml"', "circle"), ("steps = 1".encode("utf-16"), "UTF-8")],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        loading.load(GrpoConfig, tmp_path / "a.toml")


def test_a_mistake_is_one_line_and_writes_nothing(tmp_path):
    result = egolap("grpo", "smoke", "--out", tmp_path / "run", "stpes=3", status=2)
    assert result.stderr == "error: smoke: unknown key 'stpes'; did you mean 'steps'?\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    ["demo", "data simulate", "data prepare a --spec cr5", "import a", "export a", "codec fast cr5 --data a"],
)
def test_a_bucket_is_not_taken_for_a_local_folder(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="gs://bucket/out must be on a local"):
        here(*command.split(), "--out", "gs://bucket/out")
    assert not list(tmp_path.iterdir())


def test_the_version_is_the_projects():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert egolap("--version").stdout == f"{project['version']}\n"


def test_help_score_and_status_import_nothing_heavy():
    code = "import sys, egolap.cli.commands, egolap.rewards.lines, egolap.runs.status; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "egolap.runs.status" in modules
    assert not {"jax", "ray", "mujoco", "torch"} & set(modules)


def test_the_configuration_page_is_current():
    page = runpy.run_path(TESTS.parent / "docs/configuration.py")
    assert page["PAGE"].read_text(encoding="utf-8") == page["render"](), "run python docs/configuration.py"
