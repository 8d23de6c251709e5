"""Flags that several commands share. One left unset keeps the setting's own default."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from forelens.study import DEFAULT_MODEL

Model = Annotated[
    str | None, Option(metavar="ID|DIR", help=f"A hub id or a folder.  [default: {DEFAULT_MODEL}]")
]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit on the hub.")]
Device = Annotated[str | None, Option(help="auto, cpu, mps, cuda or cuda:N.")]
Dtype = Annotated[str | None, Option(help="auto, float32, bfloat16 or float16.")]
TrustRemoteCode = Annotated[
    bool | None, Option("--trust-remote-code", help="Run code from the model's repository.")
]
Ray = Annotated[
    str | None,
    Option(metavar="local|ADDRESS", help="Spread the work over this machine's GPUs or a cluster."),
]
GpusPerWorker = Annotated[
    int | None, Option(help="With --ray, for a model too large for one GPU.  [default: 1]")
]
Lenses = Annotated[
    list[str] | None,
    Option(
        "--lens",
        metavar="[NAME=]SOURCE",
        help="logit, jacobian, a file, a folder or hf://repo/path. Repeatable; logit is always "
        "read.  [default: jacobian]",
    ),
]
Seed = Annotated[int | None, Option(help="Seeds sampling, positions and halves.  [default: 0]")]
MaxNewTokens = Annotated[
    int | None, Option(help="[default: 4096 for native thinking, 256 for prompted reasoning]")
]
Temperature = Annotated[float | None, Option(help="0 is greedy.  [default: the model family's]")]
TopP = Annotated[float | None, Option(help="1 turns it off.  [default: the model family's]")]
TopK = Annotated[int | None, Option(help="0 turns it off.  [default: the model family's]")]
Markers = Annotated[
    tuple[str, str] | None,
    Option(metavar="OPEN CLOSE", help="The texts around a thought, for an unknown family."),
]
Horizons = Annotated[
    str | None,
    Option(metavar="H,H,...", help="How far ahead to look.  [default: 1,2,4,8,16,24,48]"),
]
Margin = Annotated[
    float | None, Option(help="A smaller effect on foresight is called small.  [default: 0.01]")
]
PublishedMargin = Annotated[
    float | None, Option(help="The same for the published metrics.  [default: 0.025]")
]
RunPath = Annotated[Path, Argument(metavar="RUN", help="The folder of a finished run.")]

QuestionFile = Annotated[
    str | None,
    Argument(metavar="[QUESTIONS]", help="A file or an hf:// path.  [default: the built-in bank]"),
]
Column = Annotated[str | None, Option(metavar="NAME", help="Where the file's names don't tell.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")]


def given(**flags: Any) -> dict[str, Any]:
    """The flags that were set."""
    return {name: value for name, value in flags.items() if value not in (None, (), [], {})}


def named_columns(flags: dict[str, Any]) -> dict[str, str]:
    """Take the `--ROLE-column` flags out of `flags`."""
    names = [name for name in flags if name.endswith("_column")]
    return given(**{name.removesuffix("_column"): flags.pop(name) for name in names})


def whole_numbers(text: str | None, flag: str) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise BadParameter("give whole numbers, such as 1,8,24.", param_hint=flag) from None
