"""The reward role: token ids in, scores out, a whole step at a time."""

from collections.abc import Sequence

from egolap.config.jobs import RewardConfig
from egolap.config.model import Conventions
from egolap.language.grammar import Invalid
from egolap.language.tokens import Codec
from egolap.rewards.scoring import Scorer, TextGroup
from egolap.rollouts import Samples, Scores, Target


class RewardService:
    def __init__(self, config: RewardConfig, tokenizer_json: str, conventions: Conventions, reasoning: bool) -> None:
        self._scorer = Scorer(config)
        self._codec = Codec(tokenizer_json, conventions)
        self._reasoning = reasoning

    def score(self, targets: Sequence[Target], samples: Sequence[Samples]) -> list[Scores]:
        return self._scorer.score([self._read(*pair) for pair in zip(targets, samples, strict=True)])

    def _read(self, target: Target, samples: Samples) -> TextGroup:
        ends = samples.lengths - samples.finished  # without the EOS
        texts = self._codec.decode([ids[:end] for ids, end in zip(samples.tokens.tolist(), ends.tolist(), strict=True)])
        actions = [
            self._codec.split(text, self._reasoning)[1] if finished else Invalid.UNFINISHED
            for text, finished in zip(texts, samples.finished.tolist(), strict=True)
        ]
        return TextGroup(target=target, texts=[text.strip() for text in texts], actions=actions)
