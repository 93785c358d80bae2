"""The manual's commands and links.

The `long` test runs the commands with few steps, from a wheel that is installed in `EGOLAP_PEERS/wheel`. Give it
idle cores, since `doctor` has deadlines.
"""

import contextlib
import os
import re
import shlex
import subprocess

import pytest
from commands import TESTS
from typer.main import get_command

from egolap.cli.commands import app
from egolap.config.jobs import GrpoConfig, PretrainConfig
from egolap.config.loading import load
from egolap.config.task_rl import TaskRlConfig
from egolap.data.presets import read_preset

ROOT = TESTS.parent
PAGES = {page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8") for page in ROOT.glob("[!.]*/*.md")}
PAGES |= {name: (ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "CHANGELOG.md")}
SCHEMAS = {"pretrain": PretrainConfig, "grpo": GrpoConfig, "rl": TaskRlConfig}

# What a command needs that a test cannot have.
NOT_RUN = {
    r"pip install|egolap install": "the network, which the tests close",
    r"paligemma|pi05|LAP-3B|serve lap": "weights that are gated, or take many gigabytes",
    r"gpu-24gb|grpo paper": "an accelerator",
    r"--address auto": "a cluster",
    r"googleapis": "a paid service",
    r"libero": "a released policy",
}
# What is added to a command, or takes a placeholder's place, so that it takes seconds.
BRIEF = "validation.observations=8 sim.every=0"
SHORTER = {
    r"metaworld:mt50": "metaworld:reach",
    r"RECORDINGS(.*--out set)": r"droid\1 --partial instruction.default=tidy",
    r"RECORDINGS": "droid",
    r"(data simulate(?!.*--episodes 3).*)": r"\1 --episodes 24",
    r"(egolap pretrain (?!smoke).*)": rf"\1 steps=2 {BRIEF}",
    r"(egolap grpo.*)": rf"\1 steps=1 {BRIEF}",
    r"(egolap rl metaworld.*)": r"\1 env.tasks=metaworld:reach",
    r"(egolap rl .*)": r"\1 episodes=4 episodes_per_step=4 env.episodes_per_request=4 sim.every=0",
    r"(egolap eval.*--sim.*)": r"\1 episodes=1 workers=0",
    r"(egolap (eval(?!.*--sim)|compare|retrieve).*)": r"\1 --observations 16",
    r"(egolap codec oat.*)": r"\1 steps=2",
    r"(egolap study.*)": r"\1 --seeds 1 --observations 16 --sim episodes=1 --sim workers=0 "
    "grpo.steps=1 control.steps=2 grpo.sim.every=0 grpo.fleet.actors=0 grpo.validation.observations=8",
    r"(egolap grid.*)": r"\1 grid.arms=language,fast grid.observations=16 grid.sim.episodes=1 "
    "pretrain.simulated_episodes=24 pretrain.steps=2",
    r"(record\.py.*)": r"\1 --episodes 12",
    r"(drive\.py.*)": r"\1 --episodes 2",
}
SMOKE_RUN = "egolap pretrain smoke --out sft && egolap grpo smoke --init sft --out rl fleet.actors=0"
CR5_SET = "egolap data prepare banana --spec cr5 --urdf cr5_robot.urdf --out set"
NEW_LOOK = (
    "egolap data simulate --tasks all@steel --episodes 24 --out new-look && "
    f"egolap pretrain tabletop --data new-look --out sft steps=2 {BRIEF}"
)
# What a page takes for granted.
GIVEN = {
    "docs/reports.md": SMOKE_RUN,
    "docs/serving.md": f"{CR5_SET} && egolap pretrain cr5 --data set --out rl steps=2 {BRIEF}",
    "docs/weights.md": f"{CR5_SET} && egolap pretrain smoke --out rl",
    "docs/performance.md": NEW_LOOK,
    "docs/comparing.md": f"{NEW_LOOK} && for mode in action reasoning; do for seed in 0 1; do egolap grpo tabletop "
    f"--init sft --out rl-$mode-$seed sampling.mode=$mode seed=$seed fleet.actors=0 steps=1 {BRIEF}; done; done",
    "docs/baselines.md": f"{CR5_SET} && egolap pretrain smoke --out sft && egolap data simulate --episodes 24 --out a"
    " && egolap data simulate --episodes 24 --embodiment hand --out b && "
    "printf '[sets]\\na = 1\\nb = 1' > mixture.toml",
}


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", PAGES[page], re.S))
    return [re.sub(r"\s+#.*", "", line) for line in re.sub(r"\\\n\s*", "", blocks).splitlines()]


def test_every_command_parses_and_its_settings_load():
    lines = [line for page in PAGES for line in commands(page) if line.startswith("egolap ")]
    assert len(lines) > 60
    for line in lines:
        command, words = get_command(app), shlex.split(line.partition(" > ")[0])[1:]
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        given = command.make_context(command.name, words).params
        if command.name in SCHEMAS:
            load(SCHEMAS[command.name], given["config"], given["overrides"] or ())


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_the_tutorial_shows_the_spec_as_it_is():
    assert read_preset("cr5", "spec") in PAGES["docs/tutorial.md"]


def runnable(page):
    return [line for line in commands(page) if not any(re.search(pattern, line) for pattern in NOT_RUN)]


@pytest.mark.long
@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if runnable(page)])
def test_a_pages_commands_run_from_a_wheel(page, peer, recordings, tmp_path):
    env = os.environ | {"PATH": f"{peer('wheel').parent}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    inputs = {
        "banana": recordings / "cr5_banana",
        "droid": recordings / "droid_lerobot_v30",
        "cr5_robot.urdf": recordings / "kinematics/dobot_cr5/cr5_robot.urdf",
        "so101_new_calib.xml": recordings / "kinematics/so100_so101/so101_new_calib.xml",
    }
    for name, source in (inputs | {name: ROOT / name for name in ("examples", "benchmarks")}).items():
        (tmp_path / name).symlink_to(source)
    options = {"shell": True, "cwd": tmp_path, "env": env, "text": True, "stderr": subprocess.PIPE}

    def run(line):
        done = subprocess.run(line, **options)
        assert done.returncode == 0, f"{line}\n{done.stderr[-2000:]}"

    run(GIVEN.get(page, "true"))
    with contextlib.ExitStack() as serving:
        for line in runnable(page):
            for pattern, shorter in SHORTER.items():
                line = re.sub(pattern, shorter, line, count=1)
            if not line.startswith("egolap serve"):
                run(line)
                continue
            serving.close()
            server = serving.enter_context(subprocess.Popen(f"exec {line}", **options))
            serving.callback(server.terminate)
            assert any("listening" in each for each in server.stderr), line
        if page == "docs/tutorial.md":
            run(f"python -c {shlex.quote(''.join(re.findall(r'```python\n(.*?)```', PAGES[page], re.S)))}")
