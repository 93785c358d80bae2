"""`egolap grid`: the paper's systems (§4.1–4.4), pre-trained by one recipe, and compared."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from egolap import files
from egolap.config import loading
from egolap.config.codecs import FastConfig, OatConfig
from egolap.config.grid import GridConfig
from egolap.config.jobs import PretrainConfig
from egolap.config.target import TargetConfig
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.evaluation import retrieval
from egolap.experiments import comparison
from egolap.experiments.metrics import Protocol
from egolap.experiments.study import check_rationales
from egolap.orchestrator.opening import simulated
from egolap.orchestrator.pretraining import pretrain
from egolap.pretrain.initial import check_grounded
from egolap.runs.folder import RunFolder
from egolap.sim import tasks
from egolap.targets import codecs

SIMULATED_SHARES = {"robot": 75, "hand": 25}  # the paper's
IN_DOMAIN = "in-domain"
log = logging.getLogger(__name__)


class Arm(NamedTuple):
    actions: str
    reasoning: str  # empty for none
    data: str  # the mixture's name


REASONING = {
    "language": ("rationale", "", "ecot", "ecot+rationale"),
    "fast": ("rationale", ""),
    "oat": ("rationale", ""),
}
ARMS = {
    "+".join(filter(None, [actions, reasoning, "human" * (data == "all")])): Arm(actions, reasoning, data)
    for actions, kinds in REASONING.items()
    for reasoning in kinds
    for data in ("all", "robots")
} | {IN_DOMAIN: Arm("none", "", IN_DOMAIN)}


def grid(
    config: GridConfig, recipe: PretrainConfig, fast: FastConfig, oat: OatConfig, out: files.PathLike
) -> dict[str, Any]:
    """Pre-train and compare the chosen arms. The same call resumes, and more seeds or arms extend it."""
    if unknown := [name for name in config.arms if name not in ARMS]:
        raise UserError(f"there is no arm '{unknown[0]}'; choose from {', '.join(ARMS)}")
    if not recipe.reasoning_context:
        raise UserError("pretrain.reasoning_context is 0, so no arm would reason; raise it")
    tasks.select(config.sim.tasks)
    root, chosen = files.local(out), {name: ARMS[name] for name in config.arms or ARMS}
    mixtures = _mixtures(config, recipe, root)
    retrieval.queries(Mixture(mixtures["all"]), retrieval.OBSERVATIONS)  # refuses now, and not after the training
    for arm in chosen.values():
        if "ecot" in arm.reasoning:
            check_grounded(Mixture(mixtures[arm.data]))
        if "rationale" in arm.reasoning:
            check_rationales(Mixture(mixtures[arm.data]))
    runs = {name: list[RunFolder]() for name in chosen}
    for seed in range(recipe.seed, recipe.seed + config.seeds):
        for name, arm in chosen.items():
            log.info("seed %d: %s", seed, name)
            codec: files.PathLike = ""
            if arm.actions in codecs.KINDS:  # one that never trains on people must not learn them from its codec
                codec = root / "codecs" / f"{arm.actions}-{arm.data}"
                codecs.make(fast if arm.actions == "fast" else oat, mixtures[arm.data], codec)
            settings = _settings(recipe, arm, str(codec)) | {"seed": seed, "data": str(mixtures[arm.data])}
            settings["keep_best"] = False  # every arm is compared after the same number of steps
            folder = root / f"seed-{seed}" / name
            pretrain(recipe.model_copy(update=settings), folder)
            runs[name].append(RunFolder(folder))
    protocol = Protocol(
        data=mixtures[IN_DOMAIN],
        observations=config.observations,
        sim=config.sim if config.closed_loop else None,
        retrieval=mixtures["all"],
    )
    return comparison.compare_arms(runs, root / "comparison.html", protocol)


def _settings(recipe: PretrainConfig, arm: Arm, codec: str) -> dict[str, Any]:
    """The settings in which an arm differs from the shared recipe."""
    if arm.actions == "none":
        baseline = loading.load(PretrainConfig, "abc-vla")
        return {key: getattr(baseline, key) for key in ("target", "insulation", "text_weight", "reasoning_context")}
    target = TargetConfig.parse({"actions": arm.actions, "codec": codec, "reasoning": arm.reasoning or "rationale"}, "")
    return {"target": target, "reasoning_context": recipe.reasoning_context if arm.reasoning else 0.0}


def _mixtures(config: GridConfig, recipe: PretrainConfig, root: Path) -> dict[str, Path]:
    """Write a mixture file for all of the data, for its robots, and for the robot that is evaluated."""
    if root.exists() and not (root / "data").is_dir() and any(root.iterdir()):
        raise UserError(f"{root} exists and is not a grid's folder; choose another --out")
    source: files.PathLike = recipe.data
    if not source:
        for body in SIMULATED_SHARES:
            simulated(root / "data" / body, recipe.simulated_episodes, config.sim.tasks, body)
        source = _write_mixture(
            root / "data/all.toml", {body: (root / "data" / body, n) for body, n in SIMULATED_SHARES.items()}
        )
    data = Mixture(source)
    every = {name: (each.folder, share) for (name, each), share in zip(data.sets.items(), data.shares, strict=True)}
    robots = {name: member for name, member in every.items() if not data.sets[name].human}
    if not 0 < len(robots) < len(every):
        raise UserError(f"the grid needs a mixture of robots and people, and {data.location} lacks one of them")
    if (home := config.in_domain or next(iter(robots))) not in robots:
        raise UserError(f"grid.in_domain must be one of {', '.join(robots)}")
    parts = {"robots": robots, IN_DOMAIN: {home: robots[home]}}
    return {"all": data.location} | {
        name: _write_mixture(root / "data" / f"{name}.toml", sets) for name, sets in parts.items()
    }


def _write_mixture(file: Path, sets: Mapping[str, tuple[Path, float]]) -> Path:
    """Write a mixture file. One that exists must be the same, since earlier runs name it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    text = "[sets]\n"
    for name, (folder, share) in sets.items():
        relative = os.path.relpath(folder.resolve(), file.parent.resolve())
        key, path = (json.dumps(each, ensure_ascii=False) for each in (name, relative))  # as TOML quotes them too
        text += f"{key} = {{ share = {share}, path = {path} }}\n"
    if not file.exists():
        files.write_atomic(files.path(file), text.encode())
    if file.read_text(encoding="utf-8") != text:
        raise UserError(f"{file} lists other sets or shares than this grid's; give those, or choose another --out")
    return file
