"""Tells which preset spec, if any, describes a recording. Many robots share column names, so those prove nothing."""

import re

from egolap.data.descriptions import read_chains
from egolap.data.interpret import Interpreter
from egolap.data.sources.source import Recording, Source
from egolap.data.spec import PRESETS, Spec, load_spec
from egolap.errors import UserError


def recognise(source: Source, recording: Recording) -> str | None:
    """Returns the one preset that the recording's robot type or its own names point to, and that can read it."""
    evidence = " ".join([source.robot, *recording.columns, *recording.cameras, *source.absent])
    presets = {file.stem: load_spec(file.stem) for file in sorted(PRESETS.glob("*.toml"))}
    named = [name for name, spec in presets.items() if re.search(spec.recognise, evidence, re.IGNORECASE)]
    fitting = [name for name in named if _can_read(presets[name], recording)]
    return fitting[0] if len(fitting) == 1 else None


def without_description(spec: Spec) -> Spec:
    """Returns a spec that needs no URDF: this one, or its form in joint space."""
    has_joints = spec.arms and all(arm.joints for arm in spec.arms)
    return spec.model_copy(update={"frame": "joint"}) if has_joints else spec


def _can_read(spec: Spec, recording: Recording) -> bool:
    """Returns whether the spec's columns are there, and hold values in its units."""
    spec = without_description(spec)
    spec = spec.model_copy(update={"instruction": spec.instruction.model_copy(update={"default": "any"})})
    try:
        Interpreter(spec, read_chains(spec, None)).episode(0, recording)
    except UserError:
        return False
    return True
