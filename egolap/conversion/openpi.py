"""openpi-style checkpoints, such as LAP-3B and π0.5: an Orbax tree in `params/`, and statistics in `assets/`."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import tokenizers

from egolap import files
from egolap.checkpoints import store
from egolap.checkpoints.manifest import TOKENIZER, ModelMetadata
from egolap.config.model import Conventions, ModelConfig
from egolap.conversion import inventory, openpi_layout
from egolap.conversion.paligemma import PALIGEMMA
from egolap.data.embodiments import Embodiment
from egolap.data.episode import CAMERAS
from egolap.data.statistics import Range, Statistics
from egolap.errors import UserError
from egolap.language import prompt
from egolap.model import weights

METADATA = "egolap.json"  # only in a folder that egolap exported
CONFIG = "openpi_config.py"  # likewise
STATISTICS = "norm_stats.json"
CONSTANT_SPAN = 2.0  # the range that an export gives a state's constant dimension


class Release(NamedTuple):
    """The facts about a released model that openpi keeps in its code, not in the checkpoint."""

    steps: int
    cameras: int
    conventions: Conventions
    state_size: int = 1  # the least, where the release is for one kind of robot
    action_size: int = 1


LAP = Conventions(action_marker="", reason_marker="", rotation_step_deg=10)
RELEASES = {
    "LAP-3B": Release(16, 2, LAP, 10, 7),
    "LAP-3B-Libero": Release(10, 2, LAP, 10, 7),
    "pi05_base": Release(50, 3, Conventions(prompt="pi05")),
    "pi05_droid": Release(15, 2, Conventions(prompt="pi05"), 8, 8),
    "pi05_libero": Release(10, 2, Conventions(prompt="pi0"), 8, 7),
}


class Reader:
    """Reads an openpi checkpoint. `like` is a key of `RELEASES`, which a folder that egolap exported does not need."""

    def __init__(self, folder: Path, like: str) -> None:
        if like not in RELEASES and not (folder / METADATA).exists():
            raise UserError(
                f"openpi's files omit the prompt and chunk length; pass --like and one of {', '.join(RELEASES)}"
            )
        self._folder = folder
        self._like = like
        self._orbax = ocp.PyTreeCheckpointHandler()
        self._params = store.orbax_path(files.path(folder / "params"))
        try:
            tree = self._orbax.metadata(self._params).tree
        except (OSError, ValueError, KeyError):
            raise UserError(f"{folder / 'params'} is not a whole Orbax checkpoint; complete the download") from None
        entries = [([part.key for part in path], leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
        # A training run's names all end in "value".
        self._leaves = {"/".join(path[1:]).removesuffix("/value"): (path, leaf) for path, leaf in entries}
        self._shapes = {name: tuple(leaf.shape) for name, (_, leaf) in self._leaves.items()}
        self.count = len(entries)

    def metadata(self, tokenizer: tokenizers.Tokenizer) -> ModelMetadata:
        """Builds the model's metadata from an export's own file, or else from shapes, release and statistics."""
        tokenizer = PALIGEMMA.tokenizer(tokenizer)
        if (self._folder / METADATA).exists():
            fields = json.loads((self._folder / METADATA).read_bytes())
            for robot in fields.get("embodiments", {}).values():  # 0.3.0 clipped its own robots, and did not say so
                robot.setdefault("clipped", bool(robot.get("category")))
            return ModelMetadata.parse(fields | {"tokenizer": tokenizer.to_str()}, str(self._folder / METADATA))
        try:
            sizes, release = openpi_layout.sizes(self._shapes), RELEASES[self._like]
        except KeyError as error:
            raise UserError(f"{self._folder} lacks {error}; egolap imports LAP and π0.5 with their expert") from None
        sizes["expert"]["steps"] = release.steps
        model = ModelConfig.parse(sizes, str(self._folder))
        if tokenizer.get_vocab_size() > model.trunk.vocabulary:
            raise UserError("the tokenizer has more tokens than the model; name its own with --tokenizer")
        robots = _robots(self._folder / "assets", release, model.expert.size)
        if not robots:
            raise UserError(f"{self._folder} has no assets/*/{STATISTICS}; complete the download")
        if release.conventions == LAP and len(robots) == 1:  # its statistics are those of one arm's poses
            robots = {"one-arm": robots.popitem()[1]}
        return ModelMetadata(
            model=model, conventions=release.conventions, embodiments=robots, tokenizer=tokenizer.to_str()
        )

    def tensors(self, model: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
        """Checks all names and shapes, and then yields each tensor under egolap's name."""
        leaves = openpi_layout.leaves(model)
        layout = weights.parameter_specs(model)
        expected = {name: leaf.shape(layout[leaf.names[0]].shape) for name, leaf in leaves.items()}
        inventory.check(self._folder, self._shapes, expected)
        for name, leaf in leaves.items():
            # Copies, so that a stack is freed before the next is read.
            yield from zip(leaf.names, map(np.copy, leaf.split(self._restore(name))), strict=True)

    def _restore(self, name: str) -> np.ndarray:
        path, entry = self._leaves[name]
        wanted = _nested({tuple(path): entry})
        restore_args = _nested({tuple(path): ocp.RestoreArgs(np.ndarray)})
        try:
            request = ocp.args.PyTreeRestore(wanted, restore_args=restore_args, partial_restore=True)
            return jax.tree.leaves(self._orbax.restore(self._params, args=request))[0]
        except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception
            raise UserError(f"{self._folder}: {name} is damaged; complete the download") from error


def write(folder: Path, metadata: ModelMetadata, stored: store.Stored) -> set[str]:
    """Writes a checkpoint in openpi's format, and returns the names of the tensors written.

    openpi wants one tree, so the model must fit in memory once.
    """
    if not metadata.model.trunk.is_gemma:
        raise UserError("openpi has only PaliGemma's trunk; use `egolap serve`, or --format transformers")
    if not metadata.has_expert:
        raise UserError("this checkpoint has no action expert that was trained; run `egolap pretrain` from it first")
    arrays = {}
    for name, leaf in openpi_layout.leaves(metadata.model).items():
        first = stored.arrays[leaf.names[0]]
        stack = np.empty((len(leaf.names), *first.shape), first.dtype)
        for index, ours in enumerate(leaf.names):
            stack[index] = stored.read([ours])[ours]
        arrays["params", *name.split("/")] = leaf.join(stack)
    store.write_tree(files.path(folder / "params"), _nested(arrays))
    for name, robot in metadata.embodiments.items():
        assets = folder / "assets" / name.replace("/", "_")
        assets.mkdir(parents=True)
        state = robot.statistics.state
        if robot.native:  # a constant value must still become 0, where openpi would make it -1
            state = state.widened(np.where(state.span > 1e-8, 0, CONSTANT_SPAN))
        ranges = {"state": _quantiles(state), "actions": _quantiles(robot.statistics.actions)}
        (assets / STATISTICS).write_text(json.dumps({"norm_stats": ranges}, indent=1))
    (folder / METADATA).write_text(metadata.model_dump_json(exclude={"tokenizer"}, indent=1), encoding="utf-8")
    (folder / TOKENIZER).write_text(metadata.tokenizer, encoding="utf-8")
    shutil.copyfile(Path(__file__).with_name(CONFIG), folder / CONFIG)
    shutil.copyfile(prompt.__file__, folder / "prompt.py")
    return set(weights.parameter_specs(metadata.model))


def _nested(leaves: dict[tuple[str, ...], Any]) -> dict[str, Any]:
    """Builds nested dictionaries from leaves by their paths."""
    tree: dict[str, Any] = {}
    for (*branches, last), leaf in leaves.items():
        node = tree
        for key in branches:
            node = node.setdefault(key, {})
        node[last] = leaf
    return tree


def _quantiles(limits: Range) -> dict[str, list[float]]:
    """Writes a range as openpi's statistics. The mean and σ that it also demands give the same scaling."""
    return {"q01": limits.low, "q99": limits.high, "mean": limits.middle.tolist(), "std": (limits.span / 2).tolist()}


def _robots(assets: Path, release: Release, columns: int) -> dict[str, Embodiment]:
    """Reads a robot from each file of statistics. It is named by its folder, or by its path if folders share a name."""
    found = sorted(assets.rglob(STATISTICS))
    names = [file.parent.name for file in found]
    if len(set(names)) < len(names):
        names = [file.parent.relative_to(assets).as_posix() for file in found]
    cameras = list(CAMERAS[: release.cameras])
    return {
        name: Embodiment(frame="base", cameras=cameras, statistics=_read_statistics(file, release, columns))
        for name, file in zip(names, found, strict=True)
    }


def _read_statistics(file: Path, release: Release, columns: int) -> Statistics:
    def limits(entry: dict[str, list[float]], usual: int) -> Range:
        used = _unpadded_size(entry, usual, columns, whole_arms=release.conventions == LAP)
        return Range(low=entry["q01"][:used], high=entry["q99"][:used])

    try:
        found = json.loads(file.read_bytes())["norm_stats"]
        state = limits(found.get("state_eef_pose") or found["state"], release.state_size)
        return Statistics(state=state, actions=limits(found["actions"], release.action_size))
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{file} needs q01 and q99 of the state and of the actions; fetch it again") from None


def _unpadded_size(entry: dict[str, list[float]], usual: int, columns: int, whole_arms: bool) -> int:
    """Counts the dimensions of a state or action that are the robot's, and not padding.

    Padding fills all of the model's `columns`, and is 0 in every statistic. So is an idle gripper, which is why no
    dimension goes that the release's own robot has.
    """
    values = np.array([entry[key] for key in ("q01", "q99", "mean", "std", "min", "max") if entry.get(key)])
    if values.shape[1] < columns:
        return values.shape[1]
    size = len(np.trim_zeros(np.abs(values).sum(0), "b"))
    if whole_arms:
        size = usual * math.ceil(size / usual)
    return max(usual, size)
