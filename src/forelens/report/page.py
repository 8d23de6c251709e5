"""Fill the templates, to make self-contained HTML pages."""

from functools import cache
from html import escape
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from forelens import wording
from forelens.console import printable
from forelens.experiments.base import experiment
from forelens.report.charts import chart_name, experiment_charts, study_charts
from forelens.report.content import (
    NO_VERDICT,
    PLAIN_WORDS,
    SLIDER_METRICS,
    Palette,
    by_topic,
    conclusions,
    experiment_facts,
    headline_scores,
    in_brief,
    palette_for,
    published_table,
    run_facts,
    unverified_lenses,
)
from forelens.report.examples import select_examples
from forelens.report.explorer import pack_thoughts
from forelens.report.plots import export_charts
from forelens.scoring.conclusions import QUESTIONS
from forelens.scoring.metrics import FORESIGHT, METRICS, headline_measures
from forelens.scoring.readouts import BASELINES
from forelens.scoring.scorecard import Scorecard
from forelens.scoring.verdicts import TOPICS
from forelens.settings import FORESIGHT_LAGS, TOP_K, Study
from forelens.store.folder import RunFolder
from forelens.store.locations import without_folders
from forelens.wording import counted, figure, lift_phrase

Frame = dict[str, dict[str, Any]]


def run_page(folder: RunFolder, scorecard: Scorecard, study: Study) -> str:
    """A run's `report.html`. Its charts are saved in the folder as they are drawn."""
    manifest = folder.read_manifest().finished_part
    scores = headline_scores(scorecard)
    palette = palette_for(scores["lens"])
    _, raw, _ = headline_measures(study.horizons)
    charts = *study_charts(scorecard, palette, raw.horizon), *experiment_charts(scorecard)
    held, answers = pack_thoughts(folder, manifest, scorecard), conclusions(scorecard)
    lead = FORESIGHT.rows(scores).set_index("lens").loc[answers[0].lens]
    return render(
        "report.html",
        model=without_folders(manifest.model.name),
        reasoning=manifest.model.reasoning,
        versions=manifest.versions,
        study=study,
        totals=scorecard.totals,
        conclusions={each.topic: each for each in answers},
        lead=None if pd.isna(lead["lift"]) else lead,
        verdicts=by_topic(scorecard.verdicts),
        depth=scorecard.depth,
        lens_kinds={lens.kind for lens in manifest.lenses},
        unverified=unverified_lenses(manifest),
        facts=run_facts(manifest, scorecard),
        palette=palette,
        horizon=raw.horizon,
        slider=slider_frames(scores, palette),
        published=published_table(scorecard) if study.preset == "replication" else None,
        charts=export_charts(charts, folder.path),
        experiments={
            name: (
                experiment(name),
                by_topic(each.verdicts),
                experiment_facts(each, manifest.study),
            )
            for name, each in scorecard.experiments.items()
        },
        thoughts=list(held),
        packed=list(held.values()),
        examples=select_examples(list(held), answers[0].lens),
    )


def slider_frames(scores: pd.DataFrame, palette: Palette) -> dict[str, dict[str, list[Frame]]]:
    """The horizon slider's bars: by metric and readout, a frame for each horizon in turn."""
    scores = scores.sort_values("horizon")
    return {
        metric: {
            lens: [
                _frame(row)
                for row in scores[
                    (scores["metric"] == metric) & (scores["lens"] == lens)
                ].itertuples()
            ]
            for lens in palette
        }
        for metric in SLIDER_METRICS
    }


def _frame(row: Any) -> Frame:
    layer = "" if pd.isna(row.layer) else f" · layer {row.layer}"
    lengths = {
        "value": row.value,
        "floor": row.floor,
        "low": row.floor + row.low,
        "high": row.floor + row.high,
    }
    return {
        "texts": {"value": figure(row.value), "detail": lift_phrase(row) + layer},
        "lengths": {
            name: None if pd.isna(length) else round(min(max(length, 0), 1), 4)
            for name, length in lengths.items()
        },
    }


def render(template: str, **context: Any) -> str:
    return _environment().get_template(f"templates/{template}").render(context)


def notebook_frame(page: str) -> str:
    """`page` in a frame, where its styles and scripts can't touch the notebook's."""
    # Without a base, a link to a section would load the notebook inside the frame.
    page = page.replace("<head>", '<head><base href="about:srcdoc">', 1)
    return (
        f'<iframe srcdoc="{escape(page)}" sandbox="allow-scripts" title="forelens" '
        'style="width: 100%; height: 820px; border: 0"></iframe>'
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("forelens.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_inert,
    )
    environment.globals |= {
        "wording": wording,
        "counted": counted,
        "in_brief": in_brief,
        "chart_name": chart_name,
        "NO_VERDICT": NO_VERDICT,
        "PLAIN_WORDS": PLAIN_WORDS,
        "TOPICS": TOPICS,
        "METRICS": METRICS,
        "BASELINES": BASELINES,
        "QUESTIONS": QUESTIONS,
        "LAGS": FORESIGHT_LAGS,
        "TOP_K": TOP_K,
    }
    return environment


def _inert(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
