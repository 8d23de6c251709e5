"""`results.traces`: each trace beside its question and its grade."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from forelens.questions.grading import grade_trace, reply_of
from forelens.records import Question, Trace, Vocabulary
from forelens.store.folder import RunFolder
from forelens.store.tables import TRACES, to_records

# These get a column only where some question has one.
_OPTIONAL_FIELDS = ("middle", "swap_to", "swap_answer")


def trace_table(
    folder: RunFolder, vocabulary: Vocabulary, split: Mapping[str, str]
) -> pd.DataFrame:
    by_id = {question.id: question for question in folder.read_questions()}
    stored = folder.traces.read() or TRACES.empty_table()
    places = pc.index_in(stored["question_id"], pa.array(by_id, pa.string()))
    stored = stored.take(np.lexsort((stored["sample"], places)))
    traces = to_records(stored, Trace)
    questions = [by_id[trace.question_id] for trace in traces]
    grades = [grade_trace(*pair, vocabulary) for pair in zip(traces, questions, strict=True)]
    texts = {
        "half": [split.get(each.id) for each in questions],
        "question": [each.text for each in questions],
        "answer": [each.answer for each in questions],
        "reply": [reply_of(each, vocabulary) for each in traces],
        "stated_answer": [each.stated for each in grades],
    }
    table = stored.to_pandas().assign(**{k: pd.array(v, "string") for k, v in texts.items()})
    table["correct"] = pd.array([each.correct for each in grades], "boolean")
    for name, column in _other_columns(questions).items():
        while name in table:
            name += " (file)"
        table[name] = column
    # `read`, `track` and `states` take their default positions from these.
    study = folder.read_manifest().study
    table.attrs["study"] = {
        name: getattr(study, name) for name in ("seed", "horizons", "positions")
    }
    return table


def _other_columns(questions: Sequence[Question]) -> dict[str, pd.Series]:
    rows = [
        {"system": dict(each.history).get("system")}
        | {name: getattr(each, name) for name in _OPTIONAL_FIELDS}
        | dict(each.extras)
        for each in questions
    ]
    cells = pd.DataFrame(rows, dtype="string").dropna(axis=1, how="all")
    return {name: _typed(column) for name, column in cells.items()}


def _typed(column: pd.Series) -> pd.Series:
    """As truths or numbers if every cell is one. 007 and 1.10 stay as they were typed."""
    filled = column.dropna()
    if filled.str.lower().isin(["true", "false"]).all():
        return column.str.lower() == "true"
    if filled.str.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.(0|[0-9]*[1-9]))?(e-[0-9]{2})?").all():
        return pd.to_numeric(column)
    return column
