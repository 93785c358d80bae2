"""The tokenizer, statistics and dimensions with which pre-training begins."""

from egolap.checkpoints.manifest import Card
from egolap.config.jobs import PretrainConfig
from egolap.data.dataset import Dataset
from egolap.language.tokens import Codec, fit_tokenizer

TOKENIZER_WINDOWS = 20_000


def from_scratch(config: PretrainConfig, dataset: Dataset) -> Card:
    windows = (dataset.train[position] for position in dataset.train.spread(TOKENIZER_WINDOWS))
    texts = (text for window in windows for text in (window.instruction, window.rationale) if text)
    tokenizer = fit_tokenizer(texts, config.conventions, config.model.trunk.vocabulary)
    trunk = config.model.trunk.model_copy(update={"vocabulary": Codec(tokenizer, config.conventions).size})
    model = config.model.model_copy(update={"trunk": trunk})
    return extended(Card(model=model, conventions=config.conventions, statistics={}, tokenizer=tokenizer), dataset)


def extended(card: Card, dataset: Dataset) -> Card:
    """Statistics that a model was trained with stay; a new category of robot brings its own."""
    return card.model_copy(update={"statistics": {dataset.info.category: dataset.info.statistics} | card.statistics})
