"""Varied questions to train a future lens on, made of patterns and words from a vocabulary.

They needn't make sense: what matters is that the model writes about many things in many ways.
"""

import re
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from forelens.english import STOP_WORDS
from forelens.errors import InputError
from forelens.questions.question_set import load_questions
from forelens.records import Question, Vocabulary
from forelens.seeds import stream

PATTERNS = Path(__file__).with_suffix(".txt")
NUMBERS = {"digit": range(2, 10), "small": range(10, 60), "large": range(60, 1000)}


def training_prompts(vocabulary: Vocabulary, seed: int) -> Iterator[Question]:
    """An endless series. No pattern is a question of the bank, and no word drawn is in one."""
    patterns = PATTERNS.read_text(encoding="utf-8").splitlines()
    fillers = _words(vocabulary) | {slot: list(map(str, each)) for slot, each in NUMBERS.items()}

    def filled(draws: np.random.Generator, slot: re.Match[str]) -> str:
        choices = fillers[slot[1]]
        # Squaring favours the low ids, which are the common words.
        return choices[int(draws.random() ** 2 * len(choices))]

    for number in count():
        fill = partial(filled, stream("training prompt", seed, number))
        yield Question(str(number), re.sub(r"{(\w+)}", fill, patterns[number % len(patterns)]))


def _words(vocabulary: Vocabulary) -> dict[str, list[str]]:
    """Whole words by part of speech, as far as the vocabulary's other words show it."""
    bank = load_questions().questions
    asked = " ".join(f"{each.text} {each.answer} {each.middle}" for each in bank)
    avoided = STOP_WORDS | set(re.findall(r"[a-z]+", asked.lower()))
    labels = map(vocabulary.label, range(len(vocabulary)))
    known = dict.fromkeys(text[1:] for text in labels if re.fullmatch(r" [A-Za-z][a-z]{2,}", text))
    free = [word for word in known if not {word.lower(), f"{word.lower()}s"} & avoided]
    if not free:
        raise InputError("This vocabulary has no English words to ask about. Give --questions.")
    lower = [word for word in free if word.islower() and len(word) > 3]
    verbs = {word for word in lower if f"{word.removesuffix('e')}ed" in known}
    kinds = {
        "noun": [word for word in lower if f"{word}s" in known and word not in verbs],
        "adjective": [word for word in lower if f"{word}ly" in known],
        "name": [word for word in free if len(word) > 4 and word.lower() not in known],
    }
    kinds["word"] = [word for word in lower if {f"{word}s", f"{word}ly"} & known.keys()]
    return {slot: words or free for slot, words in kinds.items()}
