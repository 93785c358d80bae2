"""`egolap bench trained data=SET`: `bench-small`'s model, trained on your recordings, on its own completions."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import tokenizers
from pydantic import PositiveInt

from egolap.bench import timing, update, workloads
from egolap.config.base import Settings
from egolap.config.jobs import GrpoConfig, PretrainConfig
from egolap.config.model import Conventions
from egolap.data import dataset, writing
from egolap.data.mixture import Mixture
from egolap.language import grammar, prompt, tokens
from egolap.orchestrator.pretraining import pretrain

PIECES = r" ?[^\W\d]+|\d|\W"  # as PaliGemma splits such text: whole words, and single digits
KEPT_EPISODES = 12


class Options(Settings):
    """Options of `egolap bench trained`."""

    data: str
    out: str = ""
    """Where the trained model is kept, so that it is trained only once."""
    steps: PositiveInt = 400
    share_prefix: bool = False
    chunk_tokens: PositiveInt = 228


def measure(updates: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Pre-trains the model, and times GRPO updates with and without the prefix tree."""
    options, workload = timing.options(Options, overrides), workloads.WORKLOADS["bench-small"]
    with timing.scratch() as scratch:
        out, data = Path(options.out or scratch), Mixture(dataset.Dataset(options.data).folder)
        if not (out / "start").exists():
            _fill_cameras(data, out / "set", workload.cameras)
            workloads.make_checkpoint(workload, data, out / "start", _words(data, workload.model.trunk.vocabulary))
        # Most steps see the cameras as recorded, which is quicker.
        pretrain(_training(data.location, options.steps, 2e-3), out / "first", out / "start")
        pretrain(_training(out / "set", max(2, options.steps // 16), 3e-4), out / "second", out / "first")
        results = {}
        for name, merge in {"tree": True, "prefix_sharing_alone": False}.items():
            settings = [
                f"sampling.merge={merge}",
                f"fleet.share_prefix={options.share_prefix}",
                "sampling.max_tokens=56",
                f"update.chunk_tokens={options.chunk_tokens}",
            ]
            config = GrpoConfig.model_validate(
                workloads.configure(workload, 1 + updates, [*settings, "sampling.ignore_eos=false"]).model_dump()
                | {"rewards": {}}
            )
            results[name] = update.time_updates(config, Mixture(out / "set"), out / "second", scratch / name)
    alone = results["prefix_sharing_alone"]["seconds_per_observation"]
    gain = alone / results["tree"]["seconds_per_observation"]
    return results["tree"] | {"seconds_per_observation_with_prefix_sharing_alone": alone, "gain_of_the_tree": gain}


def _training(data: Path, steps: int, rate: float) -> PretrainConfig:
    return PretrainConfig.model_validate(
        {
            "data": str(data),
            "steps": steps,
            "batch_size": 4,
            "precision": "float32",
            "ema_decay": 0.9,
            "flow_weight": 0,
            "reasoning_context": 0,
            "validation": {"every": 0},
            "optimizer": {"learning_rate": rate, "warmup_steps": steps // 10, "decay_steps": steps},
        }
    )


def _words(data: Mixture, size: int) -> tokenizers.Tokenizer:
    """Builds a word-level tokenizer of `size` tokens that covers the prompts and the grammar."""
    splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex(PIECES), "isolated")
    seen = [data.train[position] for position in data.train.evenly_spaced(256)]
    texts = [prompt.write_prompt(each.instruction, frame, each.state) for each in seen for frame in prompt.FRAME_NAMES]
    texts += [f" {a.positive} {a.negative} {a.unit}, 0123456789." for a in grammar.AXES]
    texts += [f" {text}" for text in (*grammar.GRIPPER_PHRASES, *grammar.ARM_LABELS)] + [Conventions().action_marker]
    words = dict.fromkeys(
        [*tokens.SPECIAL, "<unk>", *(word for text in texts for word, _ in splitter.pre_tokenize_str(text))]
    )
    words |= dict.fromkeys(f"<{i}>" for i in range(size - len(words)))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.Fuse()
    return tokenizer


def _fill_cameras(data: Mixture, out: Path, count: int) -> None:
    """Copies some episodes, with their images repeated up to `count`, so that the prefix is `bench-small`'s."""
    (source,) = data.sets.values()
    entries = []
    shutil.rmtree(out, ignore_errors=True)
    for entry in source.index.slice(0, KEPT_EPISODES).to_pylist():
        table = dataset.read_episode(source.folder, entry["episode"])
        images = pa.array([(row * count)[:count] for row in table["images"].to_pylist()], table["images"].type)
        table = table.drop_columns("images").append_column("images", images).replace_schema_metadata()
        entries.append(entry | writing.store(out, entry["episode"], table))
    info = source.info.model_dump(exclude={"index_digest"}) | {"cameras": workloads.CAMERAS[:count]}
    writing.write_info(out, pa.Table.from_pylist(entries), **info)
