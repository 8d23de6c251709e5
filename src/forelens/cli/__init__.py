"""The `forelens` command: flags in, tables out.

Commands import what they need when they run, so that `--help` is quick.
"""

import errno
import signal
import sys
from typing import Annotated, NoReturn

import typer

import forelens
from forelens.cli import experiments, fit, inspect, study
from forelens.errors import ForelensError
from forelens.escaping import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    study.run,
    experiments.steer,
    experiments.thinking,
    study.report,
    inspect.peek,
    inspect.questions,
):
    app.command()(command)
app.add_typer(fit.app, name="fit")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"forelens {forelens.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Test whether a reasoning model holds words before it writes them."""


def main() -> None:
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    # A machine that is being taken away sends SIGTERM, and finished work is written as on Ctrl-C.
    before = {each: signal.signal(each, interrupt) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        app(prog_name="forelens")
    except BaseException as error:
        # On its way here, an interruption may have been turned into any other error.
        if received:
            _exit("Stopped. Run the same command again to resume.", 128 + received[0])
        if isinstance(error, ForelensError):
            _exit(f"Error: {error}")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _exit(f"Error: {error.strerror}. Make room, then run the same command again.")
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _exit(message: str, status: int = 1) -> NoReturn:
    typer.echo(printable(message), err=True)
    sys.exit(status)
