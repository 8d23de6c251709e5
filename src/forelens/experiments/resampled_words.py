"""The `resampled` baseline: the words that fresh continuations agree on, scored as a lens's are."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from forelens.records import Trace
from forelens.scoring.metrics import Outcomes, outcomes_at_lags
from forelens.scoring.positions import DonorGroups, ReadPositions, other_questions
from forelens.scoring.readouts import NULL_BASELINES, Readout, Readouts, WordLists
from forelens.scoring.scored_run import ScoredRun
from forelens.scoring.summary import ChosenLayers, chosen_readouts
from forelens.scoring.words import Words
from forelens.settings import FORESIGHT_LAGS, TOP_K

RESAMPLED = "resampled"


def score_resampled(
    run: ScoredRun, layers: ChosenLayers, rows: pd.DataFrame
) -> tuple[list[str], Outcomes]:
    """The names of `resampled` and of the run's readouts, with their `foresight` at these cuts."""
    words, traces = run.positions.words, run.first_traces
    lists, read = {}, defaultdict(list)
    for (id_, cut), some in rows.groupby(["question_id", "cut"]):
        trace, position = traces[id_], int(cut) - 1
        lists[trace.key, position] = _agreed_words(words, trace, position, some["output_ids"])
        read[trace.key].append(position)
    asked = set(rows["question_id"])
    questions = [each for each in run.distinct_questions if each.id in asked]
    groups = DonorGroups(questions, run.split, run.manifest.study)
    own = [traces[each.id] for each in questions]
    positions = ReadPositions(groups.questions, own, read, words, run.originals)

    names = chosen_readouts(run.readouts.names, layers, "foresight")
    names = [name for name in names if name.lens not in NULL_BASELINES]
    index = {place: n for n, place in enumerate(_places(run.positions))}
    stored = run.readouts.only(names).top_words(np.array([index[p] for p in _places(positions)]))
    table = WordLists(min(TOP_K, stored.shape[2]), len(words.of_token))
    columns = [np.array([lists[place] for place in _places(positions)]), *stored.swapaxes(0, 1)]
    numbers = np.column_stack([table.add(column) for column in columns])
    readouts = Readouts([Readout(RESAMPLED, None), *names], numbers, numbers, table)
    donors, block = other_questions(positions, groups), positions.span(range(len(questions)))
    outcomes = outcomes_at_lags(positions, readouts, donors, block, FORESIGHT_LAGS)
    return [name.lens for name in readouts.names], outcomes


def _agreed_words(
    words: Words, trace: Trace, position: int, continuations: Sequence[np.ndarray]
) -> list[int]:
    """The first words by how many continuations have them as targets; ties go to the earlier."""
    before = trace.ids[: position + 1]
    targets = [words.targets([*before, *each], position) for each in continuations]
    by_lag = sorted((lag, word) for each in targets for word, lag in each.items())
    best = [word for word, _ in Counter(word for _, word in by_lag).most_common(TOP_K)]
    return best + [-1] * (TOP_K - len(best))


def _places(positions: ReadPositions) -> list[tuple[tuple[str, int], int]]:
    pairs = zip(positions.trace.tolist(), positions.position.tolist(), strict=True)
    return [(positions.traces[trace].key, position) for trace, position in pairs]
