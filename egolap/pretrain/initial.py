"""The tokenizer, statistics and dimensions with which pre-training begins."""

from collections.abc import Iterator

from egolap.checkpoints.manifest import ModelMetadata
from egolap.config import provenance
from egolap.config.base import flatten
from egolap.config.jobs import PretrainConfig
from egolap.config.model import AdaptConfig
from egolap.data import contract
from egolap.data.loader import calibration_samples
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.language.prompt import clean
from egolap.language.tokens import Tokenizer, fit_tokenizer
from egolap.pretrain import adaptation
from egolap.targets.target import reasons

TOKENIZER_SAMPLES = 20_000


def from_scratch(config: PretrainConfig, data: Mixture, codes: int = 0) -> ModelMetadata:
    """The metadata of a new model, with a tokenizer fitted to `data`. `codes` is the action tokenizer's size."""
    if config.lora.rank or config.freeze_vision or config.adapt != AdaptConfig():
        raise UserError("lora, freeze_vision and adapt are for a model that has weights; set base, or pass --init")
    texts, vocabulary = _texts(config, data), config.model.trunk.vocabulary
    joint_space = any(each.info.joints for each in data.sets.values())
    tokenizer = fit_tokenizer(texts, config.conventions, vocabulary, config.target.grounded, codes, joint_space)
    trunk = config.model.trunk.model_copy(update={"vocabulary": Tokenizer(tokenizer, config.conventions).size})
    metadata = ModelMetadata(
        model=config.model.model_copy(update={"trunk": trunk}),
        conventions=config.conventions,
        embodiments=contract.adapt({}, data),
        tokenizer=tokenizer,
        actions=config.target.actions,
        expert_trained=config.flow_weight > 0,
    )
    return metadata.having_seen(data)


def _texts(config: PretrainConfig, data: Mixture) -> Iterator[str]:
    """Yields the instructions and the reasoning of some samples."""
    for position in data.train.evenly_spaced(TOKENIZER_SAMPLES):
        sample = data.train[position]
        yield from filter(None, (sample.instruction, reasons(config.target, sample)))


def continued(config: PretrainConfig, metadata: ModelMetadata, data: Mixture, codes: int = 0) -> ModelMetadata:
    """The metadata of a model that goes on from `metadata`, adapted to the robots of `data`."""
    if not metadata.embodiments:  # what it has not learnt is the config's to choose
        model = metadata.model.model_copy(update={"expert": config.model.expert})
        metadata = metadata.model_copy(update={"model": model, "conventions": config.conventions})
    metadata = adaptation.adapted(config.adapt, metadata, (f" {clean(text)}" for text in _texts(config, data)))
    if not metadata.pretrained:
        metadata = metadata.model_copy(update={"conventions": config.conventions, "embodiments": {}})
    if codes:  # refuses now what the trainer would refuse later
        Tokenizer(metadata.tokenizer, metadata.conventions).code_ids(codes)
    robots = contract.adapt(metadata.embodiments, data)
    known = [(robot.frame, robot.statistics) for robot in metadata.embodiments.values()]
    expert_fits = metadata.has_expert and all((robot.frame, robot.statistics) in known for robot in robots.values())
    changes = {
        "embodiments": robots,
        "actions": config.target.actions,
        "expert_trained": config.flow_weight > 0 or expert_fits,
    }
    return metadata.model_copy(update=changes).having_seen(data)


def resumed(config: PretrainConfig, metadata: ModelMetadata, data: Mixture) -> ModelMetadata:
    """The metadata of a model that goes on with the data that it was training on."""
    robots = contract.as_trained(metadata.embodiments, data)
    expert_trained = metadata.expert_trained or config.flow_weight > 0
    return metadata.model_copy(update={"embodiments": robots, "expert_trained": expert_trained})


def check_joint_space(config: PretrainConfig, data: Mixture) -> None:
    """Refuse settings under which a robot in joint space, which has no text to learn, would teach nothing."""
    if config.target.codec or not config.flow_weight:
        data.require_language("pre-training with action codes, or with flow_weight=0,")
    if config.insulation and all(each.info.joints for each in data.sets.values()):
        raise UserError(
            f"{data.location} is in joint space, which has no language actions, so the trunk can learn only from the "
            "flow loss; set insulation=false"
        )


def check_grounded(data: Mixture) -> None:
    """Refuse data that has nothing for ECoT's targets."""
    if not any(sample.subtask or sample.boxes or sample.trace for sample in calibration_samples(data.train)):
        raise UserError(
            f"{data.location} has no subtasks, boxes or traces for ecot; "
            "add them with `egolap annotate labels=grounding`, or with a lens in the spec"
        )


def check_asked(config: PretrainConfig, metadata: ModelMetadata) -> None:
    """Refuse other dimensions or conventions than the starting checkpoint has. A preset's simply give way to these."""
    given = {".".join(key) for key in provenance.given_keys(config, config.provenance, None)}
    asked = flatten(config.model_dump(include={"model", "conventions"}))
    has = flatten(metadata.model_dump(include={"model", "conventions"}))
    for key in sorted((asked.keys() & given) - {"model.trunk.vocabulary"}):
        if asked[key] != has[key]:
            raise UserError(
                f"the checkpoint does not fit: its {key} is {has[key]}, not {asked[key]}; change the config"
            )
