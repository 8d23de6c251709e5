"""What a command has stored, set against what `run.json` says that it set out to do."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from forelens.names import REPORT
from forelens.records import Verdict
from forelens.runs.folder import RunFolder
from forelens.scoring.experiments.estimates import EFFECT_COLUMNS, Row
from forelens.scoring.scorecard import Findings
from forelens.scoring.survey import Survey
from forelens.scoring.verdicts.wording import counted

STEERING, THINKING = "steering", "thinking"
REMOVE, PLANT, SWAP = "remove", "plant", "swap"
MODES, REMOVAL = "modes", "removal"
COMMANDS = {STEERING: "steer", THINKING: "thinking"}
UNFINISHED = "unfinished"


class Trials:
    """One command's trials, and the findings that are gathered from them."""

    def __init__(
        self, folder: RunFolder, name: str, survey: Survey, layers: dict[str, dict[str, int]]
    ) -> None:
        self.name, self.survey = name, survey
        self.settings = survey.manifest.experiments[name]
        self.questions = {question.id: question for question in survey.questions}
        self.rows: list[Row] = []
        self.verdicts: list[Verdict] = []
        self.counts: Counter[str] = Counter()
        self.notes = list(self._on_design(layers))
        table = folder.trials(name).read()
        keys = ["experiment", "question_id"]
        stored = pd.DataFrame(columns=keys) if table is None else table.to_pandas()
        # A question's rows are stored together, so this order is the same however it was resumed.
        self._stored = stored.sort_values(keys, kind="stable", ignore_index=True)

    def planned(self, experiment: str) -> list[str]:
        return self.settings["questions"].get(experiment, [])

    def run_size(self, experiment: str) -> int:
        """How many questions a run needs for the experiment's to be its reported half."""
        return 2 * len(self.planned(experiment))

    def finished(self, experiment: str, topic: str) -> pd.DataFrame | None:
        """The experiment's rows. While some are missing it has none, and a verdict says so."""
        rows = self._stored[self._stored["experiment"] == experiment]
        planned = set(self.planned(experiment))
        if missing := planned - set(rows["question_id"]):
            sentence = (
                f"This experiment is unfinished: {len(missing):,} of "
                f"{counted(len(planned), 'question')} are still to do. Run "
                f"`forelens {COMMANDS[self.name]}` on this folder again to finish it."
            )
            self.verdicts.append(Verdict(topic, UNFINISHED, sentence))
            return None
        return rows[rows["question_id"].isin(planned)]

    def count_unasked(self, experiment: str, eligible: Iterable[str]) -> None:
        """Count the `eligible` reported questions that the limit left out."""
        reported = {each for each in eligible if self.survey.split[each] == REPORT}
        unasked = reported - set(self.planned(experiment))
        self.counts[f"reported questions beyond the limit, in {experiment}"] = len(unasked)

    def reply(self, ids: Sequence[int]) -> str:
        return self.survey.vocabulary.text(ids, keep_special=False)

    def findings(self) -> Findings:
        effects = pd.DataFrame(self.rows, columns=list(EFFECT_COLUMNS)).astype(EFFECT_COLUMNS)
        counts = {phrase: int(count) for phrase, count in self.counts.items()}
        return Findings(effects, self.verdicts, counts, self.notes)

    def _on_design(self, layers: dict[str, dict[str, int]]) -> Iterator[str]:
        lens, band = self.settings["lens"], self.settings["band"]
        span = f"layers {band[0]} to {band[-1]}" if len(band) > 1 else f"layer {band[0]}"
        yield f"The band is {span}, chosen on the select half. Figures are from the report half."
        if lens in layers and (chosen := layers[lens]["foresight"]) != band[-1]:
            yield (
                f"The run has grown since, and now chooses layer {chosen} for the lens {lens}. "
                "The band was kept, so that all trials are alike. To start again with the new "
                f"layer, move the folder trials/{self.name} away."
            )
