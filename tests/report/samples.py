"""Runs, findings and peeks for the report's tests."""

from dataclasses import replace
from itertools import product

import pandas as pd

from forelens.experiments.steering_verdicts import LATER, OWN_CHANGE
from forelens.records import Verdict
from forelens.report.page import run_page
from forelens.report.peek import Peek
from forelens.report.results import Results
from forelens.scoring.scorecard import Findings, write_scorecard
from tests.support.synthetic_runs import scorecard_of, write_synthetic_run

# What is written, and how it must show.
LITERALLY = {
    '<think></script><!--"<img src=x onerror=alert(1)>': None,
    "[bold]loud[/bold] :smile: {{ 7 * 7 }}": None,
    "\x1b[2J\x1b]0;title\x07 wiped": "\\x1b[2J\\x1b]0;title\\x07 wiped",
    "法国的首都是哪里": None,
    "מהי בירת צרפת \u202eflipped": "מהי בירת צרפת \\u202eflipped",
    "巴黎".encode() + b" \xe4 half": "巴黎 \\xe4 half",
}
HOSTILE = list(LITERALLY)
SHOWN = [shown or written for written, shown in LITERALLY.items()]
HOSTILE_NAMES = ("</script><b>'\"&\\", "=1+1\x1b[2J", "[bold]中文", "constructor")


def reported(folder, study=None, change=lambda scorecard: scorecard):
    study = study or folder.read_manifest().study
    scorecard = change(scorecard_of(folder, study))
    write_scorecard(folder, scorecard)
    results = Results(folder.path, study, scorecard)
    results.report_path.write_text(run_page(folder, scorecard, study), encoding="utf-8")
    return results


def with_experiments(scorecard):
    directions = {"jacobian": 0.8, "logit": 0.2, "unrelated": 0.05, "random": 0.0}
    modes = {"thinking": 0.7, "not thinking": 0.4}
    steering = [
        *(("remove", "", d, 1.0, OWN_CHANGE, -size) for d, size in directions.items()),
        *(
            ("plant", "", direction, dose, LATER, size * dose / 2)
            for (direction, size), dose in product(directions.items(), (0, 0.5, 1, 2))
        ),
    ]
    thinking = [
        *(("accuracy", mode, "none", None, "share right", size) for mode, size in modes.items()),
        *(
            ("removal", mode, direction, None, "a new outcome", -size * directions[direction])
            for (mode, size), direction in product(modes.items(), ("jacobian", "random"))
        ),
    ]
    experiments = {
        "steering": _findings(steering, Verdict("remove", "yes", "Removing it hurts: by 0.8.")),
        "thinking": _findings(thinking, Verdict("thinking", "no", "Thinking changes nothing.")),
    }
    return replace(scorecard, experiments=experiments)


def _findings(rows, verdict):
    columns = ["experiment", "condition", "direction", "dose", "outcome", "value"]
    effects = pd.DataFrame(rows, columns=columns).astype({"dose": float})
    effects = effects.assign(
        low=effects["value"] - 0.05, high=effects["value"] + 0.05, trials=96, questions=24
    )
    return Findings(effects, [verdict], {"entities of several tokens": 3}, ["A note on method."])


def make_peek(path, *, track=True, **settings):
    """The tracked word is ranked 1 at layer 1 of the Jacobian lens, at the third position only."""
    folder = write_synthetic_run(path, 1, positions="all", **settings)
    (trace,), readings = folder.read_traces(), folder.readings.read()
    vocabulary = folder.read_vocabulary()
    ranks = readings.select(["lens", "layer", "position"]).to_pandas()
    first = ranks["position"].min()
    peak = (ranks["lens"] == "jacobian") & (ranks["layer"] == 1) & (ranks["position"] == first + 2)
    ranks = ranks.assign(word=vocabulary.label(trace.ids[first + 9]).strip(), rank=5000)
    ranks["first_token_only"] = False
    ranks.loc[peak, "rank"] = 1
    return Peek(
        question=folder.read_questions()[0],
        trace=trace,
        vocabulary=vocabulary,
        model="/home/someone/models/tiny",
        reasoning="native",
        readings=readings,
        ranks=ranks if track else pd.DataFrame(),
    )
