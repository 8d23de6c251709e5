"""A researcher's own edit: add, remove or swap a word's direction, then generate or score."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Unpack

import numpy as np
import pandas as pd

from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.errors import SettingsError
from forelens.experiments.design import state_norms
from forelens.experiments.steering import dosed_vectors, word_vectors
from forelens.lenses.catalog import describe_lens, resolve_lenses
from forelens.lenses.lens import LensSource, LogitLens
from forelens.model.edits import Edit, Vectors
from forelens.model.loading import ModelSource, Tokenizer, load_model, model_name
from forelens.records import Question
from forelens.scoring.following import single_token
from forelens.settings import DEFAULT_MODEL, ModelSettings, Sampling, Study, checked, number

Text = str | Sequence[int]
"""Raw text, or token ids such as those of `Steerer.prompt` or of a trace."""
Indices = int | Iterable[int]

# Far beyond any dose that leaves a model able to write.
LARGEST_DOSE = 1000


@dataclass(frozen=True)
class WordEdit:
    """An edit along a word's direction, which a `Steerer` makes and can apply to any text."""

    make: Callable[[Sequence[int], Sequence[int]], Edit]
    """From a text's ids, and the positions to edit."""
    positions: Sequence[int] | None
    reaches_new_tokens: bool = True


class Steerer:
    """Edits along one lens's directions. The other arguments are those of `load_model`.

    `positions` index the text followed by what is generated, and a negative one counts back from
    the end of the text. By default, every position but the first is edited.
    """

    def __init__(
        self,
        model: ModelSource = DEFAULT_MODEL,
        lens: LensSource = "jacobian",
        *,
        tokenizer: "Tokenizer | None" = None,
        **settings: Unpack[ModelSettings],
    ) -> None:
        lenses = resolve_lenses([lens], model_name(model))
        self.model = load_model(model, tokenizer, **settings)
        self.lens = lenses[0] if lenses else LogitLens(range(self.model.blocks))
        describe_lens(self.lens, self.model)  # Refuses another model's lens.

    def add(
        self, word: str, layers: Indices, positions: Indices | None = None, dose: float = 1.0
    ) -> WordEdit:
        """Add `dose` times the text's median state norm, shared among the layers."""
        (vectors,) = self._vectors([word], layers, dose)

        def make(ids: Sequence[int], at: Sequence[int]) -> Edit:
            norms = dict(zip(vectors, state_norms(self.model, [ids], vectors), strict=True))
            return Edit.add(dosed_vectors(vectors, norms, dose), at)

        return WordEdit(make, _positions(positions))

    def remove(
        self, word: str, layers: Indices, positions: Indices | None = None, dose: float = 1.0
    ) -> WordEdit:
        """Project out a `dose` share of the state's part along the word's direction."""
        (vectors,) = self._vectors([word], layers, dose)
        return WordEdit(lambda _, at: Edit.remove(vectors, at, dose), _positions(positions))

    def swap(
        self,
        word: str,
        other: str,
        layers: Indices,
        positions: Indices | None = None,
        dose: float = 1.0,
    ) -> WordEdit:
        """Exchange two words' coordinates, as the unedited run has them, within the given text."""
        first, second = self._vectors([word, other], layers, dose)
        return WordEdit(
            lambda _, at: Edit.swap(first, second, at, dose),
            _positions(positions),
            reaches_new_tokens=False,
        )

    def prompt(self, question: str, thinking: bool = True) -> list[int]:
        """The ids of `question` in the model's chat template, as a run would ask it."""
        return self.model.chat.prompt_ids(Question("prompt", question), thinking)

    def generate(
        self,
        text: Text,
        edit: WordEdit | None = None,
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
    ) -> str:
        """What the model writes after `text`. Calls with one `seed` share their random numbers."""
        checked(Study, {"max_new_tokens": max_new_tokens, "seed": seed})
        ids, chat = self._ids(text), self.model.chat
        placed = None if edit is None else _placed(edit, ids, max_new_tokens)
        edits = [None, placed] if placed and placed.clamps else [placed]
        job = Job(ids, max_new_tokens, seed, edits)
        (branches,) = decode_all(self.model, [job], Sampling(temperature, top_p, top_k))
        return chat.vocabulary.text(t for t in branches[-1].output_ids if t not in chat.stop_ids)

    def score(self, text: Text, edit: WordEdit) -> pd.DataFrame:
        """Each token's log probability, with the edit and without.

        The table has `token`, `unedited`, `edited` and `change`, by position from 1. An edit at
        one position first shows in the token at the next.
        """
        ids = self._ids(text)
        if len(ids) < 2:
            raise SettingsError("There is nothing to score in one token. Give a longer text.")
        job = Job(ids, edits=[None, _placed(edit, ids, 0)], score_from=1)
        (branches,) = decode_all(self.model, [job], Sampling(0))
        unedited, edited = np.array([branch.log_probs for branch in branches], np.float32)
        tokens = [self.model.chat.vocabulary.label(token) for token in ids[1:]]
        columns = {"token": tokens, "unedited": unedited, "edited": edited}
        index = pd.RangeIndex(1, len(ids), name="position")
        return pd.DataFrame(columns | {"change": edited - unedited}, index)

    def _vectors(self, words: Sequence[str], layers: Indices, dose: float) -> list[Vectors]:
        number(-LARGEST_DOSE, LARGEST_DOSE).checked("dose", dose)
        tokens = [single_token(word, self.model.chat.vocabulary) for word in words]
        found = word_vectors(self.model, self.lens, tokens, _indices("layers", layers))
        return [found[token] for token in tokens]

    def _ids(self, text: Text) -> list[int]:
        chat = self.model.chat
        ids = chat.encode_document(text) if isinstance(text, str) else _listed_ids(text)
        if not (len(text) and all(0 <= token < self.model.head.tokens for token in ids)):
            raise SettingsError("Give some text, or ids from this model's vocabulary.")
        if chat.context is not None and len(ids) >= chat.context:
            raise SettingsError(
                f"The text takes {len(ids):,} tokens, and the model's context holds "
                f"{chat.context:,}. Shorten it."
            )
        return ids


def _listed_ids(given: Sequence[int]) -> list[int]:
    try:
        return [operator.index(each) for each in given]
    except TypeError:
        raise SettingsError(f"Give one text, as a string or ids, not {given!r:.60}.") from None


def _indices(name: str, given: Indices) -> list[int]:
    indices = list(given) if isinstance(given, Iterable) else [given]
    if not (indices and all(isinstance(index, Integral) for index in indices)):
        raise SettingsError(f"{name} must be one whole number or several, not {given!r}.")
    return sorted({int(index) for index in indices})


def _positions(given: Indices | None) -> list[int] | None:
    return None if given is None else _indices("positions", given)


def _placed(edit: WordEdit, ids: Sequence[int], new_tokens: int) -> Edit:
    end = len(ids) + new_tokens * edit.reaches_new_tokens
    if edit.positions is None:
        return edit.make(ids, range(1, end))
    if outside := [position for position in edit.positions if not -len(ids) <= position < end]:
        raise SettingsError(
            f"Position {outside[0]} is out of this edit's reach. Use positions 0 to {end - 1}, or "
            f"-{len(ids)} to -1 from the end of the text."
        )
    return edit.make(ids, sorted({p + len(ids) if p < 0 else p for p in edit.positions}))
