"""All that the trainer knows of what it teaches."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from egolap import files
from egolap.config.target import TargetConfig
from egolap.data.dataset import Sample
from egolap.data.loader import Processor
from egolap.language import grounding
from egolap.targets import codecs


class Target(NamedTuple):
    reasons: Callable[[Sample], str]  # what may come before the action; empty where a window has nothing
    actions: Callable[[Sequence[Sample]], Sequence[str | list[int]]]  # as text, or as token ids


def make_target(config: TargetConfig, processor: Processor, codec: files.PathLike) -> Target:
    """`codec` is where the run keeps its copy, if it needs one."""
    before = functools.partial(reasons, config)
    if config.actions == "language":
        return Target(before, lambda windows: [processor.target(window).action for window in windows])
    if config.actions == "none":
        return Target(before, lambda windows: [list[int]() for _ in windows])
    chunk_codec = codecs.open_codec(codec, [config.actions])
    ids = processor.tokenizer.code_ids(chunk_codec.size)

    def actions(windows: Sequence[Sample]) -> list[list[int]]:
        return [[ids[code] for code in row] for row in chunk_codec.encode(list(map(processor.chunk, windows)))]

    return Target(before, actions)


def reasons(config: TargetConfig, window: Sample) -> str:
    parts = {"ecot": grounding.composite(window.subtask, window.boxes, window.trace), "rationale": window.rationale}
    return " ".join(filter(None, (parts[name] for name in config.reasoning.split("+"))))
