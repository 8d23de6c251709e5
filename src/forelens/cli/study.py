"""`forelens run` and `forelens report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

import forelens as fl
from forelens.cli import options as flag
from forelens.cli.options import given, named_columns, whole_numbers


def run(
    context: Context,
    questions: flag.QuestionFile = None,
    model: flag.Model = None,
    lenses: flag.Lenses = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder.  [default: runs/MODEL]")
    ] = None,
    limit: Annotated[int | None, Option(help="Take this many questions, evenly by kind.")] = None,
    samples: Annotated[int | None, Option(help="Thoughts a question.  [default: 1]")] = None,
    positions: Annotated[
        str | None, Option(metavar="N|all", help="Positions read a thought.  [default: 16]")
    ] = None,
    traces: Annotated[
        list[str] | None,
        Option(metavar="FILE|RUN", help="Read traces generated elsewhere. Repeatable."),
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="replication", help="The published Qwen3-8B design.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Settings in TOML, which flags override.")
    ] = None,
    seed: flag.Seed = None,
    max_new_tokens: flag.MaxNewTokens = None,
    temperature: flag.Temperature = None,
    top_p: flag.TopP = None,
    top_k: flag.TopK = None,
    markers: flag.Markers = None,
    horizons: flag.Horizons = None,
    margin: flag.Margin = None,
    published_margin: flag.PublishedMargin = None,
    donors: Annotated[
        str | None, Option(metavar="kind|any", help="The questions that give a floor.")
    ] = None,
    question_column: flag.Column = None,
    answer_column: flag.Column = None,
    id_column: flag.Column = None,
    kind_column: flag.Column = None,
    choices_column: flag.Column = None,
    context_column: flag.Column = None,
    sheet: flag.Sheet = None,
    revision: flag.Revision = None,
    device: flag.Device = None,
    dtype: flag.Dtype = None,
    trust_remote_code: flag.TrustRemoteCode = None,
    ray: flag.Ray = None,
    gpus_per_worker: flag.GpusPerWorker = None,
) -> None:
    """Think, read, score and report. Run it again to resume."""
    from forelens.report.terminal import print_results

    flags = {name: value for name, value in context.params.items() if name not in ("out", "config")}
    columns = named_columns(flags)
    settings = given(
        **flags
        | {
            "columns": columns,
            "horizons": whole_numbers(horizons, "--horizons"),
            "positions": int(positions) if positions and positions.isdecimal() else positions,
        }
    )
    study = fl.Study.from_toml(config, **settings) if config else fl.Study(**settings)
    print_results(fl.run(study, out))


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="One run folder, or several.")],
    horizons: flag.Horizons = None,
    margin: flag.Margin = None,
    published_margin: flag.PublishedMargin = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For a comparison.  [default: runs/comparison]")
    ] = None,
) -> None:
    """Score and draw again, with no model; compare several runs."""
    from forelens.report.terminal import print_comparison, print_results

    if out and len(runs) == 1:
        raise BadParameter("one run's report is written in its own folder.", param_hint="--out")
    lags = whole_numbers(horizons, "--horizons")
    scored = [
        fl.rescore(run, horizons=lags, margin=margin, published_margin=published_margin)
        for run in runs
    ]
    if len(scored) == 1:
        print_results(scored[0])
    else:
        print_comparison(fl.compare(scored, out))
