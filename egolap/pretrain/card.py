"""The tokenizer, statistics and dimensions with which pre-training begins."""

from egolap.checkpoints.manifest import Card
from egolap.config.base import flatten
from egolap.config.jobs import PretrainConfig
from egolap.data import embodiments
from egolap.data.mixture import Mixture
from egolap.errors import UserError
from egolap.language.tokens import Codec, fit_tokenizer
from egolap.targets.target import reasons

TOKENIZER_WINDOWS = 20_000


def from_scratch(config: PretrainConfig, data: Mixture, codes: int = 0) -> Card:
    """`codes` is the size of the target's codec."""
    windows = (data.train[position] for position in data.train.spread(TOKENIZER_WINDOWS))
    texts = (text for window in windows for text in (window.instruction, reasons(config.target, window)) if text)
    tokenizer = fit_tokenizer(texts, config.conventions, config.model.trunk.vocabulary, config.target.grounded, codes)
    trunk = config.model.trunk.model_copy(update={"vocabulary": Codec(tokenizer, config.conventions).size})
    return Card(
        model=config.model.model_copy(update={"trunk": trunk}),
        conventions=config.conventions,
        embodiments=embodiments.learnt(data, {}),
        tokenizer=tokenizer,
        actions=config.target.actions,
    )


def continued(config: PretrainConfig, card: Card, data: Mixture, codes: int = 0) -> Card:
    """Statistics that a model was trained with stay; a new category of robot brings its own."""
    if not card.pretrained:  # what it has not learnt is the config's to choose
        model = card.model if card.embodiments else card.model.model_copy(update={"expert": config.model.expert})
        card = card.model_copy(update={"model": model, "conventions": config.conventions, "embodiments": {}})
    asked, has = flatten(config.model_dump(exclude_unset=True)), flatten(card.model_dump(exclude={"embodiments"}))
    for key in sorted(asked.keys() & has.keys() - {"model.trunk.vocabulary"}):
        if asked[key] != has[key]:
            raise UserError(
                f"the checkpoint does not fit: its {key} is {has[key]}, not {asked[key]}; change the config"
            )
    if codes:
        Codec(card.tokenizer, card.conventions).code_ids(codes)  # refuses now what the trainer would refuse later
    robots = embodiments.learnt(data, card.embodiments)
    return card.model_copy(update={"embodiments": robots, "actions": config.target.actions})
