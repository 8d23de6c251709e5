"""The `forelens` command: flags in, tables out.

Commands import what they need when they run, so that `--help` is quick.
"""

import sys
from typing import Annotated

import typer

import forelens
from forelens.cli import fit, inspect, study
from forelens.errors import ForelensError
from forelens.escaping import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (study.run, study.report, inspect.peek, inspect.questions):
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
    try:
        app(prog_name="forelens")
    except ForelensError as error:
        typer.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(1)
