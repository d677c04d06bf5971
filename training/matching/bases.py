"""Which encoders are worth trying, going by the language and the lengths of the texts."""

import random
from collections.abc import Collection
from dataclasses import dataclass

from turnout.training.calibrating.word_rates import language_of

CHARACTERS_PER_TOKEN = 3.5
SAMPLED_TEXTS = 300
SOME_FOREIGN, MOSTLY_FOREIGN = 0.1, 0.6  # Shares of the texts that are not in English.
LONG_CHARACTERS = 1000  # About a small encoder's window.
# The most that a second encoder may cost to try, in parameters times tokens. On two cores that is about half a minute,
# or two where the tuning of the encoder will take longer anyway.
TRIAL_WORK = {"cpu": 6e12, "cuda": 1e16}
TRIAL_WORK_FACTOR_IF_TUNING = 4


@dataclass(frozen=True)
class DefaultEncoder:
    name: str
    parameters: float  # In its layers, which is what a token costs.


SMALL = DefaultEncoder("sentence-transformers/all-MiniLM-L6-v2", 11e6)
LARGE = DefaultEncoder("sentence-transformers/all-mpnet-base-v2", 85e6)
MULTILINGUAL = DefaultEncoder("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 21e6)
FOR_LONG_TEXTS = DefaultEncoder("ibm-granite/granite-embedding-small-english-r2", 28e6)


def encoders_to_try(texts: Collection[str], device: str, quickly: bool) -> list[str]:
    """The first is used unless a later one does clearly better."""
    sample = random.Random(0).sample(sorted(texts), min(len(texts), SAMPLED_TEXTS))
    foreign = sum(language_of(text) != "en" for text in sample) / len(sample)
    characters = sum(map(len, texts))
    if foreign >= MOSTLY_FOREIGN:
        first, others = MULTILINGUAL, []
    elif foreign >= SOME_FOREIGN:
        first, others = MULTILINGUAL, [SMALL]
    else:
        is_long = 2 * sum(len(text) for text in texts if len(text) > LONG_CHARACTERS) > characters
        first, others = SMALL, [FOR_LONG_TEXTS, LARGE] if is_long else [LARGE]
    budget = TRIAL_WORK[device] * (1 if quickly else TRIAL_WORK_FACTOR_IF_TUNING)
    affordable = [each for each in others if each.parameters * characters / CHARACTERS_PER_TOKEN <= budget]
    return [each.name for each in (first, *affordable)]
