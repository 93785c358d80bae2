"""`egolap annotate`: copies a dataset, with model-labelled reasoning on its training episodes."""

import bisect
import collections
import contextlib
import sqlite3
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import filelock
import numpy as np
from tqdm import tqdm

from egolap import files
from egolap.annotation.anchors import anchors
from egolap.annotation.annotator import Annotator, AnnotatorConfig
from egolap.annotation.labels import Labels
from egolap.annotation.questions import QUESTIONS, Question
from egolap.config.model import Conventions
from egolap.data import prepare, windows
from egolap.data.dataset import GROUNDING, Dataset, Sample
from egolap.errors import JobError, UserError
from egolap.language import grammar

HISTORY = 3  # earlier commands in a request
MAX_UNUSABLE = 20  # replies in a row; beyond that, the model cannot do the job and asking on only costs money


def annotate(source: files.PathLike, out: files.PathLike, config: AnnotatorConfig) -> dict[str, Any]:
    """Labels the dataset at `source`, writes the labelled copy to `out`, and returns a summary.

    Replies are stored beside `out` as they arrive, so the same call resumes without asking for them again.
    """
    dataset = Dataset(source)
    dataset.require_language("annotate")
    out = files.local(out)
    annotator = Annotator(config)
    dataset.verify()
    files.check_free(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    file = out.with_name(f"{out.name}.labels.sqlite")
    questions = {name: QUESTIONS[name] for name in config.labels}
    request = [dataset.digest, config.model, config.stride_seconds]
    columns: dict[str, Labels] = {}
    counts: collections.Counter[str] = collections.Counter()
    credit = f"model-labelled by {config.model}"
    credits: dict[str, Any] = {"rationale_source": credit} if "rationale" in questions else {}
    if "grounding" in questions:
        credits["notes"] = [*dataset.info.notes, f"subtasks and boxes are {credit}"]

    def texts(episode: int, frames: list[int]) -> dict[str, list[str]]:
        return {name: _labels_by_frame(labels.of(episode, name), frames) for name, labels in columns.items()}

    try:
        with filelock.FileLock(f"{file}.lock", timeout=0), contextlib.ExitStack() as stack:
            for question in questions.values():
                labels = stack.enter_context(contextlib.closing(Labels(file, question, request)))
                counts.update(_label(dataset, config, annotator, question, labels))
                columns |= {name: labels for name in question.fields if name in ("rationale", *GROUNDING)}
            prepare.relabel(dataset, out, texts, credits)
    except filelock.Timeout:
        raise UserError(f"another job is annotating into {out}; wait for it") from None
    except sqlite3.Error as error:
        raise JobError(f"{file}: {error}") from error
    return {"set": str(out), "labels": str(file), "model": config.model} | dict(counts)


def _label(
    dataset: Dataset, config: AnnotatorConfig, annotator: Annotator, question: Question, labels: Labels
) -> dict[str, int]:
    """Asks `question` at every anchor that has no label yet, and returns the counts of labelled and unusable ones.

    An anchor without a usable reply is stored as blank. It is asked again only with another token limit or effort.
    """
    asked_as = f"{config.model}, max_tokens={config.max_tokens}, reasoning_effort={config.reasoning_effort}"
    labels.forget_unusable(unless_asked_as=asked_as)

    def ask(sample: Sample, command: str, history: list[str]) -> bool:
        reply = annotator.label(question, sample, command, history)
        labels.add(sample, asked_as, reply or ("", ""))
        return reply is not None

    waiting: collections.deque[Future[bool]] = collections.deque()
    pool = ThreadPoolExecutor(config.concurrency)
    unusable_in_a_row = 0
    try:
        for request in _requests(dataset, config, question, labels):
            waiting.append(pool.submit(ask, *request))
            if len(waiting) > config.concurrency:
                unusable_in_a_row = 0 if waiting.popleft().result() else unusable_in_a_row + 1
            if unusable_in_a_row == MAX_UNUSABLE:
                break
        for reply in waiting:
            reply.result()
    except BaseException:
        annotator.stop()
        raise
    finally:
        pool.shutdown(cancel_futures=True)  # requests under way are paid for, so they are awaited and stored
    if unusable_in_a_row == MAX_UNUSABLE or not labels.counts()["labelled"]:
        labels.forget_unusable()
        raise JobError(
            f"{config.model} keeps replying without the JSON asked for; raise max_tokens, or use another model"
        )
    return labels.counts()


def _requests(
    dataset: Dataset, config: AnnotatorConfig, question: Question, labels: Labels
) -> Iterator[tuple[Sample, str, list[str]]]:
    """Yields each anchor still to be labelled: its sample, its language action, and those of the anchors before it."""
    stride = max(1, round(config.stride_seconds * dataset.info.fps))
    for episode in tqdm(dataset.train.episodes(), "episodes", len(dataset.train.indices), disable=None):
        done = labels.of(episode[0].episode, question.fields[1])
        states = np.stack([sample.state for sample in episode])
        history: list[str] = []
        for number, position in enumerate(anchors(states, stride)):
            sample = episode[position]
            command = grammar.write(windows.net_motion(sample.actions), sample.grippers, Conventions())
            if sample.frame not in done and number % question.every == 0:
                yield sample, command, history[-HISTORY:]
            history.append(command)


def _labels_by_frame(by_anchor: dict[int, str], frames: list[int]) -> list[str]:
    """Gives each frame the label of the anchor that began its segment."""
    starts = list(by_anchor)
    texts = ["", *by_anchor.values()]  # a frame before the first anchor has none
    return [texts[bisect.bisect_right(starts, frame)] for frame in frames]
