"""Which words and positions are steered. No model is needed, and no outcome is looked at."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow.compute as pc

from forelens.errors import SettingsError
from forelens.experiments.design import Design, question_span
from forelens.experiments.lexicon import Lexicon
from forelens.models.chat import Chat
from forelens.records import Question, Trace
from forelens.runs.folder import RunFolder
from forelens.runs.positions import read_positions
from forelens.scoring.experiments.trials import PLANT, REMOVE, SWAP
from forelens.seeds import seed_for, stream
from forelens.study import FORESIGHT_LAGS, TOP_K, Study

# How many positions, up to and including t, `remove` and `plant` edit.
WINDOW = 4
REMOVALS_A_QUESTION = 4

Tops = Mapping[str, Mapping[int, Sequence[int]]]
"""Direction, then position, to a lens's top tokens there."""


@dataclass(frozen=True)
class Trial:
    experiment: str
    question_id: str
    seed: int = 0
    ids: Sequence[int] = ()
    positions: range = range(0)
    token: int = 0
    """The word that is removed or planted, or the entity that is swapped in."""
    unrelated: int = 0
    """What takes the place of `token` in the control."""
    middle: int | None = None
    lag: int | None = None
    foreseen_by: str | None = None
    skipped: str | None = None
    """Why it can't be run, as a phrase to count by."""


def removals(trace: Trace, tops: Tops, lexicon: Lexicon, seed: int) -> list[Trial]:
    """One trial for each of a few words that either lens foresaw, at one of those positions."""
    word_of, foreseen = lexicon.words.of_token, defaultdict(list)
    for position in sorted({position for each in tops.values() for position in each}):
        for word, lag in lexicon.words.targets(trace.ids, position).items():
            if lenses := [name for name, each in tops.items() if word in word_of[each[position]]]:
                foreseen[word].append((position, lag, " and ".join(lenses)))
    blank = Trial(REMOVE, trace.question_id)
    if not foreseen:
        return [replace(blank, skipped="questions in which no word was foreseen")]
    random, trials = stream(REMOVE, seed, trace.question_id), []
    words = random.permutation(sorted(foreseen))
    for word in words[:REMOVALS_A_QUESTION]:
        position, lag, foreseen_by = foreseen[word][random.integers(len(foreseen[word]))]
        trial = replace(
            blank,
            ids=trace.ids[: position + FORESIGHT_LAGS.stop],
            positions=_window(position),
            token=trace.ids[position + lag],
            lag=lag,
            foreseen_by=foreseen_by,
        )
        trials.append(with_controls(trial, trace.ids, lexicon, seed))
    spare = replace(blank, skipped=f"foreseen words beyond a question's {REMOVALS_A_QUESTION}")
    return trials + [spare] * len(words[REMOVALS_A_QUESTION:])


def planting(trace: Trace, lexicon: Lexicon, study: Study) -> Trial:
    blank, random = Trial(PLANT, trace.question_id), stream(PLANT, study.seed, trace.question_id)
    if not (positions := read_positions(trace, study)):
        return replace(blank, skipped="thoughts too short to read")
    if (token := lexicon.absent_word(trace.ids, random)) is None:
        return replace(blank, skipped="thoughts that leave no word to plant")
    position = int(random.choice(positions))
    trial = replace(blank, ids=trace.ids[: position + 1], positions=_window(position), token=token)
    return with_controls(trial, trace.ids, lexicon, study.seed)


def swapping(question: Question, trace: Trace, chat: Chat, lexicon: Lexicon, seed: int) -> Trial:
    """The model is asked for the answer alone, so that the middle entity stays unspoken."""
    blank = Trial(SWAP, question.id)
    try:
        middle, other = (chat.spellings(w or "")[0] for w in (question.middle, question.swap_to))
    except SettingsError:
        return replace(blank, skipped="questions with an entity of several tokens")
    ids = chat.prompt_ids(question, thinking=False)
    positions = range(question_span(chat, question, thinking=False).start, len(ids))
    trial = replace(blank, ids=ids, positions=positions, token=other, middle=middle)
    answers = chat.encode(f" {question.answer} {question.swap_answer}")
    return with_controls(trial, [*trace.ids, *ids, middle, *answers], lexicon, seed)


def with_controls(trial: Trial, related: Sequence[int], lexicon: Lexicon, seed: int) -> Trial:
    """`trial` with its random numbers, and with an unrelated word that is not in `related`."""
    seed = seed_for(trial.experiment, seed, trial.question_id, trial.token)
    unrelated = lexicon.unrelated_word(trial.token, related, stream("unrelated", seed))
    if unrelated is None:
        return replace(trial, skipped="words with no unrelated word to compare")
    return replace(trial, seed=seed, unrelated=unrelated)


def stored_tops(folder: RunFolder, design: Design, traces: Sequence[Trace]) -> dict[str, Tops]:
    """By question id: what each lens read in these traces, at its chosen layer."""
    tops: dict[str, dict] = {t.question_id: {d: {} for d in design.readouts} for t in traces}
    keys = {trace.key for trace in traces}
    for table in folder.readings.tables():
        for direction, (lens, layer) in design.readouts.items():
            wanted = (pc.field("lens") == lens) & (pc.field("layer") == layer)
            for row in table.filter(wanted & pc.field("question_id").isin(list(tops))).to_pylist():
                if (row["question_id"], row["sample"]) in keys:
                    tops[row["question_id"]][direction][row["position"]] = row["top_ids"][:TOP_K]
    return dict(tops)


def _window(position: int) -> range:
    return range(position - WINDOW + 1, position + 1)
