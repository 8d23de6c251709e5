"""`forelens steer` and `forelens thinking`."""

from typing import Annotated

from typer import Context, Option

import forelens as fl
from forelens.cli import options as flag
from forelens.cli.options import given

MovedModel = Annotated[
    str | None, Option(metavar="ID|DIR", help="Where the run's model is, if it has moved.")
]
MovedLens = Annotated[
    list[str] | None,
    Option("--lens", metavar="[NAME=]SOURCE", help="Where its Jacobian lens is, if it has moved."),
]


def steer(
    context: Context,
    run: flag.RunPath,
    limit: Annotated[
        int | None, Option(help="Reported questions in each experiment.  [default: 100]")
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="remove|plant|swap", help="Repeatable.  [default: all three]"),
    ] = None,
    model: MovedModel = None,
    lenses: MovedLens = None,
    device: flag.Device = None,
    trust_remote_code: flag.TrustRemoteCode = None,
    ray: flag.Ray = None,
    gpus_per_worker: flag.GpusPerWorker = None,
) -> None:
    """Remove, plant and swap words in a finished run. Run it again to resume."""
    from forelens.report.terminal import print_findings

    print_findings(fl.steer(**given(**context.params)), "steering")


def thinking(
    context: Context,
    run: flag.RunPath,
    limit: Annotated[
        int | None, Option(help="Reported questions.  [default: 100, and 48 for the removals]")
    ] = None,
    removals: Annotated[
        bool | None,
        Option("--removals", help="Remove silent content even if the model is seldom right."),
    ] = None,
    model: MovedModel = None,
    lenses: MovedLens = None,
    device: flag.Device = None,
    trust_remote_code: flag.TrustRemoteCode = None,
    ray: flag.Ray = None,
    gpus_per_worker: flag.GpusPerWorker = None,
) -> None:
    """Compare thinking with not thinking in a finished run. Run it again to resume."""
    from forelens.report.terminal import print_findings

    print_findings(fl.thinking(**given(**context.params)), "thinking")
