"""The public calls: their signatures, their documentation, and the commands that they give.

Each imports what it needs when it is called, so that `--help` is quick and opening a finished run
loads no torch.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, ParamSpec, TypeAlias, TypeVar, Unpack

from forelens.errors import SettingsError
from forelens.records import Question, Trace
from forelens.settings import (
    DEFAULT_MODEL,
    QUESTIONS,
    SWITCH,
    TEXT,
    TEXT_OR_OBJECT,
    ExperimentSettings,
    FitSettings,
    FutureSettings,
    GenerateSettings,
    Layers,
    PeekSettings,
    QuestionSource,
    ReadSettings,
    ScoringSettings,
    Setting,
    Study,
    checked,
    list_of,
    one_of,
    settings_of,
    whole,
)

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

    from forelens.lenses.lens import FittedLens, LensSource
    from forelens.model.loading import ModelSource, Tokenizer
    from forelens.report.comparison import Comparison
    from forelens.report.peek import Peek
    from forelens.report.results import Results, RunSource

__all__ = [
    "compare",
    "fit_future",
    "fit_jacobian",
    "fit_tuned",
    "generate",
    "peek",
    "read",
    "resample",
    "rescore",
    "run",
    "states",
    "steer",
    "thinking",
    "track",
]

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

COMMANDS: dict[str, Callable[..., Any]] = {}
"""The calls that the command line offers just as they are, by the command's name."""

ModelArgument = Annotated["ModelSource", Setting("A hub id or a folder.", TEXT_OR_OBJECT, "ID|DIR")]
RunArgument = Annotated[
    "RunSource", Setting("The folder of a finished run.", TEXT_OR_OBJECT, "RUN", is_argument=True)
]
MovedModel = Annotated[
    "ModelSource | None",
    Setting("Where the run's model is, if it has moved.", TEXT_OR_OBJECT, "ID|DIR"),
]
MovedLenses = Annotated[
    "Sequence[LensSource]",
    Setting(
        "Where a lens of the run is, if it has moved.",
        list_of(TEXT_OR_OBJECT),
        "[NAME=]SOURCE",
        flag="--lens",
    ),
]
Corpus = Annotated[
    str | Path | Sequence[str] | None,
    Setting("Text, or JSON Lines or Parquet with `text`; else WikiText.", TEXT_OR_OBJECT, "FILE"),
]
LensFile = Annotated[
    str | Path | None, Setting("A .safetensors file, or .pt for a released format.", TEXT, "FILE")
]

Texts: TypeAlias = "str | Trace | Sequence[str | Sequence[int] | Trace | Question] | pd.DataFrame"
"""Strings, token ids, traces, `results.traces`, or questions, which stand for their prompts."""
Positions: TypeAlias = Sequence[int] | Sequence[Sequence[int]] | slice | int | Literal["all"] | None
"""A list or a slice for all the texts, or one for each. For traces, also a count."""


def public(
    command: str | None = None,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Check a call's settings, and refuse those that it can't honour. It may be a `command` too."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
            given = dict(signature.bind(*arguments, **named).arguments)
            shared = given.pop("settings", {})
            if unknown := shared.keys() - settings_of(function):
                raise SettingsError(
                    f"{function.__name__} has no use for {', '.join(sorted(unknown))}. Its "
                    f"settings are {', '.join(settings_of(function))}."
                )
            given |= {name: value for name, value in shared.items() if value is not None}
            return function(**given | checked(function, given))  # type: ignore[call-arg]

        if command:
            COMMANDS[command] = call
        return call

    return decorate


def run(
    study: Study | None = None,
    out: str | Path | None = None,
    *,
    lenses: "Sequence[LensSource]" = (),
    model: "ModelSource | None" = None,
    tokenizer: "Tokenizer | None" = None,
) -> "Results":
    """Think, read, score and report. Run it again to resume.

    Only what the folder `out` lacks is done. `lenses` are read as well as the study's. `model` is
    one that is already loaded, to use in place of `study.model`; `tokenizer` is needed if that
    model has no name to find its own by.
    """
    from forelens.pipeline.study import run_study

    if not isinstance(study, Study | None):
        raise SettingsError(
            f'run takes a Study, such as Study(questions="quiz.csv"), not {study!r:.80}.'
        )
    return run_study(study or Study(), out, Study(lenses=lenses).lenses, model, tokenizer)


@public("steer")
def steer(
    run: RunArgument,
    *,
    limit: Annotated[int, Setting("Reported questions in each experiment.", whole(), "N")] = 100,
    only: Annotated[
        str | Sequence[str],
        Setting("Run just this.", list_of(one_of("remove", "plant", "swap"), empty=False), "NAME"),
    ] = ("remove", "plant", "swap"),
    model: MovedModel = None,
    tokenizer: "Tokenizer | None" = None,
    lenses: MovedLenses = (),
    **settings: Unpack[ExperimentSettings],
) -> "Results":
    """Remove, plant and swap words in a finished run. Run it again to resume.

    `model` and `lenses` are needed only where the run's own have moved, or were Python objects.
    """
    from forelens.pipeline.experiment import run_experiment

    options = {"limit": limit, "only": only}
    return run_experiment("steering", run, options, model, tokenizer, lenses, settings)


@public("thinking")
def thinking(
    run: RunArgument,
    *,
    limit: Annotated[
        int | None,
        Setting("Reported questions. By default 100, and 48 for the removals.", whole(), "N"),
    ] = None,
    removals: Annotated[
        bool, Setting("Remove silent content even if the model is seldom right.", SWITCH)
    ] = False,
    model: MovedModel = None,
    tokenizer: "Tokenizer | None" = None,
    lenses: MovedLenses = (),
    **settings: Unpack[ExperimentSettings],
) -> "Results":
    """Compare thinking with not thinking in a finished run. Run it again to resume.

    Questions are asked in both modes, and then again with the silent content removed: the words
    that the state holds and is not about to write. `model` and `lenses` are as for `steer`.
    """
    from forelens.pipeline.experiment import run_experiment

    options = {"limit": limit, "removals": removals}
    return run_experiment("thinking", run, options, model, tokenizer, lenses, settings)


@public("resample")
def resample(
    run: RunArgument,
    *,
    limit: Annotated[int, Setting("Reported questions to resample.", whole(), "N")] = 100,
    only: Annotated[
        str | Sequence[str],
        Setting(
            "Run just this.", list_of(one_of("words", "answers"), empty=False), "words|answers"
        ),
    ] = ("words", "answers"),
    model: MovedModel = None,
    tokenizer: "Tokenizer | None" = None,
    lenses: MovedLenses = (),
    **settings: Unpack[ExperimentSettings],
) -> "Results":
    """Cut a run's thoughts and go on, to see what is decided. Run it again to resume.

    `words` asks which coming words fresh continuations predict. `answers` asks when the answer is
    decided, written and held, and gives `results.answers`. The rest is as for `steer`.
    """
    from forelens.pipeline.experiment import run_experiment

    options = {"limit": limit, "only": only}
    return run_experiment("resampling", run, options, model, tokenizer, lenses, settings)


@public("fit jacobian")
def fit_jacobian(
    model: ModelArgument = DEFAULT_MODEL,
    corpus: Corpus = None,
    *,
    prompts: Annotated[int, Setting("Of 128 tokens each.", whole(), "N")] = 100,
    layers: Annotated[
        Layers | None,
        Setting("A slice; else all. The lowest sets the cost.", TEXT_OR_OBJECT, "START:STOP"),
    ] = None,
    out: LensFile = None,
    tokenizer: "Tokenizer | None" = None,
    **settings: Unpack[FitSettings],
) -> "FittedLens":
    """Fit the mean Jacobian from each layer to the last, as in the released lenses.

    `corpus` is a file or a list of prompts. `layers` is a list, a slice, or text such as "12:35".
    With `out`, the lens is saved there, and the fit resumes or extends to more prompts.
    """
    from forelens.pipeline.fit import fit_lens

    options = {"corpus": corpus, "prompts": prompts, "layers": layers}
    return fit_lens("jacobian", options, model, tokenizer, out, settings)


@public("fit tuned")
def fit_tuned(
    model: ModelArgument = DEFAULT_MODEL,
    corpus: Corpus = None,
    *,
    tokens: Annotated[int, Setting("The token budget.", whole(36), "N")] = 65_536,
    prompts: Annotated[
        int | None, Setting("Stop sooner, after this many prompts.", whole(2), "N")
    ] = None,
    out: LensFile = None,
    tokenizer: "Tokenizer | None" = None,
    **settings: Unpack[FitSettings],
) -> "FittedLens":
    """Train a correction for each layer, to give the model's next-token distribution.

    The last few prompts are held out, and the lens's provenance gives each layer's KL on them
    beside the logit lens's. A larger budget trains every layer again. `corpus` and `out` are as
    for `fit_jacobian`.
    """
    from forelens.pipeline.fit import fit_lens

    options = {"corpus": corpus, "tokens": tokens, "prompts": prompts}
    return fit_lens("tuned", options, model, tokenizer, out, settings)


@public("fit future")
def fit_future(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    questions: Annotated[
        QuestionSource | None, Setting("Think about these; else made-up ones.", QUESTIONS, "FILE")
    ] = None,
    traces: Annotated[
        "RunSource | Sequence[RunSource]",
        Setting("Train on these thoughts; of a run, its select half.", list_of(TEXT), "FILE|RUN"),
    ] = (),
    tokens: Annotated[int, Setting("The most tokens of thought.", whole(), "N")] = 320_000,
    max_new_tokens: Annotated[
        int, Setting("Thoughts are cut short, so that there are many.", whole(32), "N")
    ] = 128,
    layers: Annotated[
        Layers | None, Setting("A slice or a list; else eight.", TEXT_OR_OBJECT, "START:STOP|L,L")
    ] = None,
    out: LensFile = None,
    tokenizer: "Tokenizer | None" = None,
    **settings: Unpack[FutureSettings],
) -> "FittedLens":
    """Train a lens to rank the words that come later, with a baseline that sees only the text.

    A few thoughts are held out, and the lens's provenance gives each layer's foresight lift on
    them. With `out`, the fit resumes, and keeps its thoughts for a larger budget or other layers.
    A run refuses the lens if it was trained on a question that the run reports.
    """
    from forelens.pipeline.fit import fit_lens

    options: dict[str, Any] = {"questions": questions, "traces": traces, "tokens": tokens}
    options |= {"max_new_tokens": max_new_tokens, "layers": layers}
    return fit_lens("future", options, model, tokenizer, out, settings)


@public()
def rescore(
    run: "RunSource",
    *,
    answers: Annotated[
        str | Path | None, Setting("A question file with corrected gold answers.", TEXT, "FILE")
    ] = None,
    **settings: Unpack[ScoringSettings],
) -> "Results":
    """Write a run's scores and report again, with any other horizons, words or margins.

    The gold answers in `answers` replace those of the run's questions that have the same text.
    """
    from forelens.report.results import rescore_run

    return rescore_run(run, answers, settings)


@public()
def compare(
    runs: "Sequence[RunSource]",
    out: str | Path | None = None,
    *,
    pair_by_id: Annotated[
        bool, Setting("In a comparison, pair questions whose texts differ.", SWITCH)
    ] = False,
    **settings: Unpack[ScoringSettings],
) -> "Comparison":
    """Set runs side by side in the folder `out`, paired where they share questions.

    Each is taken as it was last scored, but for any `settings`. No run's folder is changed. With
    `pair_by_id`, a question needs only the same id, as when one run adds a hint to it.
    """
    from forelens.report.comparison import write_comparison

    return write_comparison(runs, Path(out or "runs/comparison"), pair_by_id, settings)


@public()
def peek(
    text: Annotated[str, Setting("The question, or a raw text.", TEXT, "TEXT", is_argument=True)],
    model: ModelArgument = DEFAULT_MODEL,
    *,
    track: Annotated[
        str | Sequence[str], Setting("Follow this word's rank.", list_of(TEXT), "WORD")
    ] = (),
    raw: Annotated[
        bool, Setting("Read the text as it stands: no template, and no thinking.", SWITCH)
    ] = False,
    tokenizer: "Tokenizer | None" = None,
    **settings: Unpack[PeekSettings],
) -> "Peek":
    """Show one thought beside what each lens reads at every position of it."""
    from forelens.pipeline.stages import peek_at

    return peek_at(text, track, raw, model, tokenizer, settings)


@public()
def generate(
    model: "ModelSource",
    questions: Sequence[Question | str],
    *,
    tokenizer: "Tokenizer | None" = None,
    **settings: Unpack[GenerateSettings],
) -> list[Trace]:
    """Let the model think, in memory. Gives each question's samples, in order.

    To call several stages, load the model once, with `load_model`.
    """
    from forelens.pipeline.stages import generate_traces

    return generate_traces(questions, model, tokenizer, settings)


@public()
def read(
    model: "ModelSource",
    texts: Texts,
    lenses: "Sequence[LensSource]" = ("logit", "jacobian"),
    *,
    positions: Positions = None,
    layers: Layers | int | None = None,
    tokenizer: "Tokenizer | None" = None,
    **settings: Unpack[ReadSettings],
) -> "pd.DataFrame":
    """Each lens's top tokens, in a table like a run's `readings`. `text` is the index in `texts`.

    A string is read as it stands, by default at every position. A trace is by default read where a
    run reads it, and a count or "all" chooses among those positions. A list or a slice reaches any,
    and negative `positions` and `layers` count from the end.
    """
    from forelens.pipeline.stages import Reader

    reader = Reader(model, tokenizer, texts, positions, {**settings, "lenses": lenses})
    return reader.readings(layers)


@public()
def track(
    model: "ModelSource",
    texts: Texts,
    words: str | Sequence[str] | Sequence[Sequence[str]],
    lenses: "Sequence[LensSource]" = ("logit", "jacobian"),
    *,
    positions: Positions = None,
    layers: Layers | int | None = None,
    tokenizer: "Tokenizer | None" = None,
    **settings: Unpack[ReadSettings],
) -> "pd.DataFrame":
    """Each word's `rank`, from 1, and `log_prob`, by `text`, `position`, `lens` and `layer`.

    `words` is one list for all the texts, or a list for each. A word ranks as its best spelling,
    with or without a space or a capital. One of several tokens is followed by its first, and has
    `first_token_only`. The lens "output" is the model's own ranking. The rest is as for `read`.
    """
    from forelens.pipeline.stages import Reader

    reader = Reader(model, tokenizer, texts, positions, {**settings, "lenses": lenses})
    return reader.ranks(words, layers)


@public()
def states(
    model: "ModelSource",
    texts: Texts,
    *,
    positions: Positions = None,
    layers: Layers | int | None = None,
    tokenizer: "Tokenizer | None" = None,
    **settings: Unpack[ReadSettings],
) -> "dict[int, Tensor]":
    """The residual stream by layer: [position, width], in fp32 on the CPU, text after text.

    Layer l is the output of block l, before any norm. The arguments are as for `read`.
    """
    from forelens.pipeline.stages import Reader

    return Reader(model, tokenizer, texts, positions, settings).states(layers)
