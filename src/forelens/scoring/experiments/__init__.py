"""From stored trials to effects and verdicts. Replies are graded here, so no model is needed."""

from forelens.runs.folder import RunFolder
from forelens.scoring.experiments.steering import steering_findings
from forelens.scoring.experiments.thinking import thinking_findings
from forelens.scoring.experiments.trials import STEERING, THINKING, Trials
from forelens.scoring.scorecard import Findings
from forelens.scoring.survey import Survey

_FINDINGS = {STEERING: steering_findings, THINKING: thinking_findings}


def score_experiments(
    folder: RunFolder, survey: Survey, layers: dict[str, dict[str, int]]
) -> dict[str, Findings]:
    """The findings of each command that has been started. `layers` are the run's chosen ones."""
    return {
        name: findings(Trials(folder, name, survey, layers))
        for name, findings in _FINDINGS.items()
        if name in survey.manifest.experiments
    }
