"""`egolap bench prepare source=FOLDER spec=NAME` and `egolap bench loader`."""

import itertools
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av

from egolap import process
from egolap.bench import timing, workloads
from egolap.config.base import Settings
from egolap.config.model import Conventions, ModelConfig
from egolap.data import contract, loader
from egolap.data.mixture import Mixture
from egolap.data.prepare import prepare
from egolap.data.processor import Processor
from egolap.data.sources import open_source
from egolap.data.spec import load_spec
from egolap.data.survey import survey
from egolap.language.tokens import Tokenizer, fit_tokenizer

BATCH, BATCHES = 32, 20


class Recordings(Settings):
    """Options of `egolap bench prepare`: the recordings, and how to read them."""

    source: str
    spec: str
    urdf: Path | None = None


class Prepared(Settings):
    """Options of `egolap bench loader`: a prepared dataset, or else a random one."""

    data: str = ""


def preparing(repeats: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Times `data prepare`, beside only decoding the same videos to RGB arrays on as many threads."""
    own = [text for text in overrides if text.partition("=")[0] in Recordings.model_fields]
    options = timing.options(Recordings, own)
    spec = load_spec(options.spec, [text for text in overrides if text not in own])
    source = open_source(options.source)
    cameras = survey(source, spec, options.urdf).cameras
    files = [file for index in source.indices for file in source.files(index, cameras)]
    videos = {file for file in files if file.suffix == ".mp4" and file.exists()}
    with timing.scratch() as scratch, ThreadPoolExecutor(process.cores()) as pool:
        outs = (scratch / str(i) for i in itertools.count())
        seconds = timing.seconds(
            lambda: prepare(options.source, spec, next(outs), options.urdf, partial=True), repeats, 0
        )
        frames, peak = Mixture(scratch / "0").summary()["frames"], timing.peak_mib()
        decoding = timing.seconds(lambda: list(pool.map(_decode, videos)), repeats, 0)
    ratio = seconds / decoding if videos else None
    return {
        "frames": frames,
        "seconds": seconds,
        "decode_seconds": decoding,
        "over_decoding": ratio,
        "peak_rss_mib": peak,
    }


def loading(repeats: int, overrides: Iterable[str]) -> dict[str, Any]:
    """Times loading shuffled samples as 224² pixels, token ids and normalised chunks, on one thread."""
    options, conventions = timing.options(Prepared, overrides), Conventions()
    with timing.scratch() as scratch:
        place = options.data or workloads.make_set(workloads.WORKLOADS["bench-small"], 256, scratch / "set").location
        start = time.perf_counter()
        data = Mixture(place)
        data.verify()
        opening = time.perf_counter() - start
        order = loader.Loader(data.train, 0)
        positions = itertools.count()
        tokenizer = Tokenizer(fit_tokenizer([data.train[0].instruction], conventions, 1024), conventions)
        processor = Processor(tokenizer, ModelConfig(), contract.robots_for_datasets(contract.adapt({}, data), data))

        def batch() -> None:
            samples = [order[next(positions)] for _ in range(BATCH)]
            processor.batch([processor.observation(sample) for sample in samples])
            for sample in samples:
                tokenizer.target(processor.target(sample).action)
                processor.actions(sample)

        seconds = timing.seconds(batch, BATCHES * repeats)
        return {
            "windows": len(data.train),
            "open_seconds": opening,
            "samples_per_second": BATCH / seconds,
            "heap_mib": timing.heap_mib(),
        }


def _decode(file: Path) -> None:
    with av.open(file) as video:
        video.streams.video[0].thread_count = 1
        scaler = av.video.reformatter.VideoReformatter()
        for frame in video.decode(video=0):
            scaler.reformat(frame, format="rgb24", threads=1).to_ndarray()
