"""The scores and verdicts that a reader is shown first."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from forelens.names import ALL_KINDS, REPORT
from forelens.records import Verdict
from forelens.report.content.wording import TOPICS
from forelens.scoring.measures import PUBLISHED_METRICS
from forelens.scoring.scorecard import Scorecard

SLIDER_METRICS = ("raw", "skip_next")


@dataclass(frozen=True)
class Topic:
    question: str
    main: list[Verdict]
    secondary: list[Verdict]
    """Those on the recall metrics, which a readout can win without seeing ahead."""


def headline_scores(scorecard: Scorecard) -> pd.DataFrame:
    """All kinds together, on the reported half, at the chosen layers."""
    scores = scorecard.scores
    return scores[scores["chosen"] & (scores["split"] == REPORT) & (scores["kind"] == ALL_KINDS)]


def all_verdicts(scorecard: Scorecard) -> list[Verdict]:
    """The study's, then each experiment's."""
    parts = [scorecard.verdicts, *(each.verdicts for each in scorecard.experiments.values())]
    return list(dict.fromkeys(verdict for part in parts for verdict in part))


def by_topic(verdicts: Sequence[Verdict]) -> list[Topic]:
    topics: dict[str, Topic] = {}
    for verdict in verdicts:
        question = TOPICS.get(verdict.topic, verdict.topic.capitalize())
        topic = topics.setdefault(question, Topic(question, [], []))
        (topic.secondary if verdict.metric in PUBLISHED_METRICS else topic.main).append(verdict)
    return list(topics.values())
