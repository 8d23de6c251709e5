"""The trials of `forelens steer`: remove, plant or swap a word, beside its controls.

A trial is one word at one place. Each of its arms, a direction at a dose, is a branch of one job.
Words and places are chosen without a look at any outcome.

| Direction | remove                         | plant               | swap                          |
|-----------|--------------------------------|---------------------|-------------------------------|
| jacobian  | project the word out           | add it              | exchange the two entities     |
| logit     | the same, with the logit lens's directions                                           |
| unrelated | subtract another word as far   | add another word    | exchange with another word    |
| random    | move as far as `jacobian` does, at each layer and position, in a random direction    |

Projecting out a word that isn't there would change next to nothing, and so be no control. The
random direction is the same in all layers, as a word's own directions are much alike.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Branch, Job
from forelens.errors import SettingsError
from forelens.experiments.design import (
    Design,
    question_span,
    random_direction,
    start_with_design,
    state_norms,
)
from forelens.experiments.effects import NONE, RANDOM, UNRELATED
from forelens.experiments.steering_verdicts import PLANT, PLANT_LAGS, REMOVE, SWAP, can_swap
from forelens.lenses.lens import Lens, directions
from forelens.model.chat import Chat
from forelens.model.edits import Edit, Vectors
from forelens.model.model import Model
from forelens.questions.question_set import take_evenly
from forelens.records import JACOBIAN, LOGIT, SELECT, Question, Trace
from forelens.scoring.following import single_token
from forelens.scoring.positions import read_positions
from forelens.scoring.readouts import Depth, tops_of
from forelens.scoring.words import Words, words_of
from forelens.seeds import seed_for, stream
from forelens.settings import FORESIGHT_LAGS, TOP_K, Sampling, Study
from forelens.store.folder import RunFolder
from forelens.store.tables import IDS, READING_KEY
from forelens.store.updates import Begun, Update
from forelens.workers.pool import Worker

if TYPE_CHECKING:
    from forelens.pipeline.experiment import ExperimentRun

Tops = Mapping[str, Mapping[int, Sequence[int]]]
"""Direction, then position, to a lens's first words there."""

# An unrelated word is drawn from about this many of the nearest in frequency.
NEIGHBOURS = 8

# Median norms are measured on the starts of a few traces.
NORM_TRACES, NORM_TOKENS = 8, 256

# How many positions, up to and including t, `remove` and `plant` edit.
WINDOW = 4
REMOVALS_A_QUESTION = 4

DOSES = {REMOVE: [0.5, 1.0], PLANT: [0.5, 1.0, 2.0], SWAP: [0.5, 1.0, 2.0]}
"""The share that is removed or swapped; what is planted, in median norms over the whole band."""

SWAP_TOKENS = 64

STEERING_TRIALS = pa.schema(
    {
        "experiment": pa.string(),
        "question_id": pa.string(),
        "trial": pa.int32(),
        "skipped": pa.string(),
        "position": pa.int32(),
        "token": pa.int32(),
        "unrelated": pa.int32(),
        "middle": pa.int32(),
        "lag": pa.int32(),
        "foreseen_by": pa.string(),
        "direction": pa.string(),
        "dose": pa.float64(),
        "output_ids": IDS,
        "ending": pa.string(),
        "log_probs": pa.list_(pa.float32()),
    }
)


@dataclass(frozen=True)
class Trial:
    """One word to edit, at some positions of one text."""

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


class WordFrequencies:
    """The content words of a run's thoughts, from which planted and unrelated words are drawn."""

    def __init__(self, words: Words, texts: Iterable[Sequence[int]]) -> None:
        self.words = words
        self._counts = np.zeros(len(words.of_token), int)
        for ids in texts:
            np.add.at(self._counts, np.array(ids, int)[words.content_mask(ids)], 1)
        self._tokens = np.flatnonzero(self._counts)

    def absent_word(self, ids: Sequence[int], random: np.random.Generator) -> int | None:
        """A token whose word is not in `ids`, drawn as often as the model writes it."""
        tokens = self._absent_from(ids)
        counts = self._counts[tokens]
        return int(random.choice(tokens, p=counts / counts.sum())) if len(tokens) else None

    def unrelated_word(
        self, token: int, ids: Sequence[int], random: np.random.Generator
    ) -> int | None:
        """A token about as frequent as `token`, of another word that is not in `ids`."""
        tokens = self._absent_from([*ids, token])
        if not len(tokens):
            return None
        distance = np.abs(np.log(self._counts[tokens] / max(self._counts[token], 1)))
        return int(random.choice(tokens[distance <= np.sort(distance)[:NEIGHBOURS][-1]]))

    def _absent_from(self, ids: Sequence[int]) -> np.ndarray:
        seen = self.words.first_occurrences(ids).word
        return self._tokens[~np.isin(self.words.of_token[self._tokens], seen)]


def run_trials(run: "ExperimentRun", limit: int, only: Sequence[str]) -> None:
    constants = {
        "doses": DOSES,
        "window": WINDOW,
        "removals_a_question": REMOVALS_A_QUESTION,
        "swap_tokens": SWAP_TOKENS,
    }
    design, seed = start_with_design(run, constants), run.study.seed
    traces, first = run.first_traces, run.questions[: design.first_questions]
    thoughts = (t.ids[t.thought_start : t.thought_end] for t in (traces[q.id] for q in first))
    frequencies = WordFrequencies(words_of(run.chat.vocabulary), thoughts)
    if "norms" not in run.settings:
        held_out = [q for q in first if run.scorecard.split[q.id] == SELECT] or first
        texts = [traces[q.id].ids[:NORM_TOKENS] for q in take_evenly(held_out, NORM_TRACES)]
        (run.settings["norms"],) = run.pool.map(partial(_norms, design), [texts])

    wanted = {
        part: take_evenly([q for q in run.reported if part != SWAP or can_swap(q)], limit)
        for part in DOSES
        if part in only
    }
    run.plan(wanted)
    tops = stored_tops(
        run.folder, run.depth, design, [traces[q.id] for q in wanted.get(REMOVE, [])]
    )
    choose: dict[str, Callable[[Question], list[Trial]]] = {
        REMOVE: lambda q: removals(traces[q.id], tops[q.id], frequencies, seed),
        PLANT: lambda q: [planting(traces[q.id], frequencies, run.study)],
        SWAP: lambda q: [swapping(q, traces[q.id], run.chat, frequencies, seed)],
    }
    work = partial(_trial_rows, design, run.settings["norms"], run.study)
    for part, questions in wanted.items():
        run.store(part, work, {q.id: choose[part](q) for q in questions}, _arm_count)


def _arm_count(trials: list[Trial]) -> int:
    return sum(len(arms_of(trial.experiment)) for trial in trials if not trial.skipped)


def _norms(design: Design, worker: Worker, texts: Sequence[Sequence[int]]) -> Iterator[list[float]]:
    yield state_norms(worker.model, texts, design.band)


def removals(trace: Trace, tops: Tops, frequencies: WordFrequencies, seed: int) -> list[Trial]:
    """One trial for each of a few words that either lens foresaw, at one of those positions."""
    foreseen = defaultdict(list)
    for position in sorted({position for each in tops.values() for position in each}):
        for word, lag in frequencies.words.targets(trace.ids, position).items():
            if lenses := [name for name, each in tops.items() if word in each[position]]:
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
        trials.append(with_controls(trial, trace.ids, frequencies, seed))
    spare = replace(blank, skipped=f"foreseen words beyond a question's {REMOVALS_A_QUESTION}")
    return trials + [spare] * len(words[REMOVALS_A_QUESTION:])


def planting(trace: Trace, frequencies: WordFrequencies, study: Study) -> Trial:
    """A trial that adds a word that the trace never uses, at one of its read positions."""
    blank, random = Trial(PLANT, trace.question_id), stream(PLANT, study.seed, trace.question_id)
    if not (positions := read_positions(trace, study)):
        return replace(blank, skipped="thoughts too short to read")
    if (token := frequencies.absent_word(trace.ids, random)) is None:
        return replace(blank, skipped="thoughts that leave no word to plant")
    position = int(random.choice(positions))
    trial = replace(blank, ids=trace.ids[: position + 1], positions=_window(position), token=token)
    return with_controls(trial, trace.ids, frequencies, study.seed)


def swapping(
    question: Question, trace: Trace, chat: Chat, frequencies: WordFrequencies, seed: int
) -> Trial:
    """A trial that exchanges the middle entity. Only the answer is asked for, so it is unsaid."""
    blank = Trial(SWAP, question.id)
    try:
        middle, other = (
            single_token(w or "", chat.vocabulary) for w in (question.middle, question.swap_to)
        )
    except SettingsError:
        return replace(blank, skipped="questions with an entity of several tokens")
    ids = chat.prompt_ids(question, thinking=False)
    positions = range(question_span(chat, question, thinking=False).start, len(ids))
    trial = replace(blank, ids=ids, positions=positions, token=other, middle=middle)
    answers = chat.encode(f" {question.answer} {question.swap_answer}")
    return with_controls(trial, [*trace.ids, *ids, middle, *answers], frequencies, seed)


def with_controls(
    trial: Trial, related: Sequence[int], frequencies: WordFrequencies, seed: int
) -> Trial:
    """`trial` with its random numbers, and with an unrelated word that is not in `related`."""
    seed = seed_for(trial.experiment, seed, trial.question_id, trial.token)
    unrelated = frequencies.unrelated_word(trial.token, related, stream("unrelated", seed))
    if unrelated is None:
        return replace(trial, skipped="words with no unrelated word to compare")
    return replace(trial, seed=seed, unrelated=unrelated)


def stored_tops(
    folder: RunFolder, depth: Depth, design: Design, traces: Sequence[Trace]
) -> dict[str, Tops]:
    """By question id: what each lens read in these traces, at its chosen layer."""
    tops: dict[str, dict] = {t.question_id: {d: {} for d in design.readouts} for t in traces}
    keys, wanted_ids = {trace.key for trace in traces}, pa.array(tops, pa.string())
    words = words_of(folder.read_vocabulary())
    for table in folder.readings.tables(depth.columns):
        for direction, (lens, layer) in design.readouts.items():
            wanted = (pc.field("lens") == lens) & (pc.field("layer") == layer)
            rows = table.filter(wanted & pc.field("question_id").isin(wanted_ids))
            lists = tops_of(rows, words, folder)[1][:, :TOP_K].tolist()
            for row, listed in zip(rows.select(READING_KEY).to_pylist(), lists, strict=True):
                if (row["question_id"], row["sample"]) in keys:
                    tops[row["question_id"]][direction][row["position"]] = listed
    return dict(tops)


def _window(position: int) -> range:
    return range(position - WINDOW + 1, position + 1)


class Arm(NamedTuple):
    """One way of running a trial."""

    direction: str
    dose: float


def arms_of(experiment: str) -> list[Arm]:
    """An experiment's arms: no edit, an edit of dose 0, and each direction at each dose."""
    order = (JACOBIAN, LOGIT, UNRELATED, RANDOM)
    dosed = [Arm(direction, dose) for direction in order for dose in DOSES[experiment]]
    return [Arm(NONE, 0.0), Arm(JACOBIAN, 0.0), *dosed]


def word_vectors(
    model: Model, lens: Lens, tokens: Sequence[int], layers: Sequence[int]
) -> dict[int, dict[int, Tensor]]:
    """Each token's direction at each layer."""
    found = {layer: directions(model, lens, torch.tensor(tokens), layer).cpu() for layer in layers}
    return {t: {layer: found[layer][row] for layer in layers} for row, t in enumerate(tokens)}


def dosed_vectors(vectors: Vectors, norms: Mapping[int, float], dose: float) -> Vectors:
    """What to add. Additions build up from layer to layer, so the layers share the dose."""
    return {layer: dose / len(norms) * norm * vectors[layer] for layer, norm in norms.items()}


class Arms:
    """Makes the edits of `trials`. `norms` has each layer of the band, with its median norm."""

    def __init__(
        self,
        model: Model,
        lenses: Mapping[str, Lens],
        norms: Mapping[int, float],
        trials: Sequence[Trial],
    ) -> None:
        words = {word for t in trials for word in (t.token, t.unrelated, t.middle)}
        tokens = sorted(word for word in words if word is not None)
        self._width, self._norms = model.width, norms
        self._vectors = {
            name: word_vectors(model, lenses[name], tokens, list(norms))
            for name in (JACOBIAN, LOGIT)
        }

    def edits(self, trial: Trial) -> list[Edit | None]:
        """The edit of each arm, in the order of `arms_of`."""
        return [self._edit(trial, *arm) for arm in arms_of(trial.experiment)]

    def _edit(self, trial: Trial, direction: str, dose: float) -> Edit | None:
        if direction == NONE:
            return None
        at, leader = trial.positions, arms_of(trial.experiment).index(Arm(JACOBIAN, dose))
        if direction == RANDOM:
            vector = random_direction(trial.seed, self._width)
            return Edit.matching(leader, dict.fromkeys(self._norms, vector), at)
        vectors = self._vectors[LOGIT if direction == LOGIT else JACOBIAN]
        word = vectors[trial.unrelated if direction == UNRELATED else trial.token]
        if trial.middle is not None:
            return Edit.swap(vectors[trial.middle], word, at, dose)
        if trial.experiment == PLANT:
            return Edit.add(dosed_vectors(word, self._norms, dose), at)
        if direction == UNRELATED:
            return Edit.matching(leader, {layer: -each for layer, each in word.items()}, at)
        return Edit.remove(word, at, dose)


def _trial_rows(
    design: Design,
    norms: list[float],
    study: Study,
    _: Begun,
    worker: Worker,
    questions: list[list[Trial]],
) -> Iterator[Update]:
    """Run each question's trials, for a row an arm. A skipped trial gives one row, saying why."""
    model, sampling = worker.model, study.sampling(worker.model.chat.convention.sampling)
    runnable = [trial for trials in questions for trial in trials if not trial.skipped]
    results: list[list[Branch]] = []
    if runnable:
        by_layer = dict(zip(design.band, norms, strict=True))
        arms = Arms(model, design.lenses(worker), by_layer, runnable)
        results = decode_all(model, [_job(t, arms.edits(t)) for t in runnable], sampling)
        pairs = zip(runnable, results, strict=True)
        _score_fluency(model, sampling, [pair for pair in pairs if pair[0].experiment == PLANT])
    branches = iter(results)
    rows = [
        row | {"trial": number}
        for trials in questions
        for number, trial in enumerate(trials)
        for row in _rows(trial, [] if trial.skipped else next(branches))
    ]
    yield Update(pa.Table.from_pylist(rows, STEERING_TRIALS))


def _job(trial: Trial, edits: Sequence[Edit | None]) -> Job:
    if trial.experiment == REMOVE:
        return Job(trial.ids, edits=edits, score_from=trial.positions.stop)
    budget = PLANT_LAGS[-1] if trial.experiment == PLANT else SWAP_TOKENS
    return Job(trial.ids, budget, trial.seed, edits)


def _score_fluency(
    model: Model, sampling: Sampling, planted: Sequence[tuple[Trial, list[Branch]]]
) -> None:
    """Give each branch the log probabilities of its text to the unedited model."""
    # Branches often write the same text, which is scored once.
    alike: dict[tuple[int, ...], list[Branch]] = {}
    for trial, branches in planted:
        for branch in branches:
            alike.setdefault((*trial.ids, *branch.output_ids), []).append(branch)
    jobs = [Job(ids, score_from=len(ids) - len(same[0].output_ids)) for ids, same in alike.items()]
    for same, (scored,) in zip(alike.values(), decode_all(model, jobs, sampling), strict=True):
        for branch in same:
            branch.log_probs = scored.log_probs


def _rows(trial: Trial, branches: Sequence[Branch]) -> Iterator[dict[str, Any]]:
    if trial.skipped:
        yield {name: getattr(trial, name) for name in ("experiment", "question_id", "skipped")}
        return
    for arm, branch in zip(arms_of(trial.experiment), branches, strict=True):
        yield vars(trial) | {"position": trial.positions[-1]} | arm._asdict() | vars(branch)
