"""The text that supervised training teaches: any reasoning, and then the action as words or codes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from egolap import files
from egolap.config.target import TargetConfig
from egolap.data.dataset import Sample
from egolap.data.processor import Processor
from egolap.language import grounding
from egolap.targets import codecs


class TextTarget(NamedTuple):
    reasons: Callable[[Sample], str]  # what may come before the action; empty where a sample has nothing
    actions: Callable[[Sequence[Sample]], Sequence[str | list[int]]]  # as text, or as token ids


def make_target(config: TargetConfig, processor: Processor, codec: files.PathLike) -> TextTarget:
    """Build the target that `config` names. `codec` is the run's copy of the action tokenizer, if it needs one."""
    before = functools.partial(reasons, config)
    if config.actions == "language":
        return TextTarget(before, lambda samples: [processor.target(sample).action or [] for sample in samples])
    if config.actions == "none":
        return TextTarget(before, lambda samples: [list[int]() for _ in samples])
    action_tokenizer = codecs.open_codec(codec, [config.actions])
    ids = processor.tokenizer.code_ids(action_tokenizer.size)

    def actions(samples: Sequence[Sample]) -> list[list[int]]:
        return [
            [ids[code] for code in row]
            for row in action_tokenizer.encode(list(map(processor.normalised_chunk, samples)))
        ]

    return TextTarget(before, actions)


def reasons(config: TargetConfig, sample: Sample) -> str:
    """The kinds of reasoning that `config` asks for, as far as the sample has them."""
    parts = {"ecot": grounding.composite(sample.subtask, sample.boxes, sample.trace), "rationale": sample.rationale}
    return " ".join(filter(None, (parts[name] for name in config.reasoning.split("+"))))
