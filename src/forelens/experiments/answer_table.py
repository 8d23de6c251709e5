"""`results.answers`: a row for each trace and cut, from the stored trials of `resample`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from forelens.experiments.answer_cuts import CutThought
from forelens.experiments.base import Trials
from forelens.records import OUTPUT, Question, Trace, Vocabulary

_TRUTHS = ("correct", "forced_correct", "forced_is_final", "decided", "written", "reached")


def cut_thoughts(
    forced: pd.DataFrame,
    questions: Sequence[Question],
    traces: Mapping[str, Trace],
    vocabulary: Vocabulary,
) -> dict[str, CutThought]:
    """By question id, from the stored rows of `forced`."""
    by_id = {question.id: question for question in questions}
    rows = forced.dropna(subset="cut").sort_values("cut") if len(forced) else forced
    return {
        id_: CutThought(
            traces[id_], by_id[id_], vocabulary, [*map(int, some["cut"])], [*some["output_ids"]]
        )
        for id_, some in rows.groupby("question_id")
    }


def answer_table(
    trials: Trials, thoughts: Mapping[str, CutThought], held: pd.DataFrame, continued: pd.DataFrame
) -> pd.DataFrame:
    """What is left out of a column is counted in `trials`."""
    usable = {id_: each for id_, each in thoughts.items() if each.final}
    table = pd.concat(map(_cut_rows, thoughts.values()), ignore_index=True)
    for more in (_continued(trials, usable, continued), _held(trials, usable, held)):
        table = table.merge(more.astype({"cut": int}), "left", ["question_id", "cut"])
    truths = [name for name in table if name in _TRUTHS or name.startswith("held_")]
    return table.astype(dict.fromkeys(truths, "boolean"))


def _cut_rows(thought: CutThought) -> pd.DataFrame:
    """The forced answers are shown even where the trace can't be used."""
    trace, own = thought.trace, thought.final
    columns = {
        "question_id": trace.question_id,
        "sample": trace.sample,
        "kind": trace.kind,
        "correct": thought.correct,
        "final_answer": pd.array([own and own.answer] * len(thought.cuts), "string"),
        "cut": thought.cuts,
        "share_of_thought": thought.shares,
        "forced_answer": pd.array([each or None for each in thought.forced], "string"),
        "forced_correct": thought.forced_correct,
        "forced_is_final": thought.is_final if own else None,
        "decided": np.arange(len(thought.cuts)) >= thought.decided_at if own else None,
        "written": thought.is_written if own else None,
    }
    return pd.DataFrame(columns).astype({name: "boolean" for name in _TRUTHS if name in columns})


def _continued(
    trials: Trials, thoughts: Mapping[str, CutThought], rows: pd.DataFrame
) -> pd.DataFrame:
    """At each cut, how many continuations reach the final answer, and if any the forced one."""
    found = []
    for (id_, cut), some in _at_cuts(rows, thoughts).groupby(["question_id", "cut"]):
        thought = thoughts[id_]
        begun = (
            thought.reply_in(int(cut), row.output_ids, int(row.answer_start))
            for row in some.dropna(subset="answer_start").itertuples()
        )
        replies = [reply for reply in begun if reply is not None]
        trials.counts["continuations that never finished"] += len(some) - len(replies)
        forced = thought.forced[thought.cuts.index(cut)]
        if replies:
            share = np.mean([thought.reaches(reply) for reply in replies])
            reached = any(thought.reaches(reply, forced) for reply in replies) if forced else None
            found.append((id_, cut, len(replies), share, reached))
    kinds = {"question_id": str, "cut": int, "continuations": "Int64", "continued": float}
    return pd.DataFrame(found, columns=[*kinds, "reached"]).astype(kinds)


def _held(trials: Trials, thoughts: Mapping[str, CutThought], rows: pd.DataFrame) -> pd.DataFrame:
    """At each cut, whether each readout puts the final answer first among the candidates.

    The floor is how often the donors' states do, each at the nearest share of its own thought.
    """
    # By the question that was ranked for, and the readout; then by whose state, and at which cut.
    firsts: dict[tuple[str, str], dict[str, dict[int, bool]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for row in _at_cuts(rows, thoughts).itertuples():
        own, *rivals = row.ranks
        # A corrected gold answer may have changed a final one since.
        if row.ranked_for in thoughts and row.candidates[0] == thoughts[row.ranked_for].answer_text:
            firsts[row.ranked_for, row.lens][row.question_id][int(row.cut)] = own < min(rivals)

    def nearest(donor: str, by_cut: Mapping[int, bool], share: float) -> bool:
        return by_cut[min(by_cut, key=lambda cut: abs(thoughts[donor].share_at(cut) - share))]

    found: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for (id_, lens), by_giver in firsts.items():
        own_cuts = by_giver.pop(id_, {})
        for cut, is_first in own_cuts.items() if by_giver else ():
            floor = [nearest(*each, thoughts[id_].share_at(cut)) for each in by_giver.items()]
            found[id_, cut] |= {f"held_{lens}": is_first, f"floor_{lens}": sum(floor) / len(floor)}
    unheld = thoughts.keys() - {id_ for id_, _ in found}
    trials.counts["answers with no rival to be told from, in held"] = len(unheld)
    held, floors = (
        [f"{k}_{n}" for n in (*trials.settings["readouts"], OUTPUT)] for k in ("held", "floor")
    )
    cells = [{"question_id": id_, "cut": cut} | each for (id_, cut), each in found.items()]
    table = pd.DataFrame(cells, columns=["question_id", "cut", *held, *floors])
    return table.astype({"question_id": str} | dict.fromkeys(floors, float))


def _at_cuts(rows: pd.DataFrame, thoughts: Mapping[str, CutThought]) -> pd.DataFrame:
    return rows[rows["question_id"].isin(thoughts) & rows["cut"].notna()]
