"""The `forelens` command. Its flags are made from the settings of the calls in `api`."""

import errno
import inspect
import json
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_origin

import typer

import forelens
from forelens import api
from forelens.errors import ForelensError
from forelens.settings import (
    SWITCH,
    TEXT,
    Setting,
    Study,
    list_of,
    read_config,
    settings_of,
)

COLUMN_ROLES = ("question", "answer", "id", "kind", "choices", "context", "system")
"""The setting `columns` is a flag for each of these, such as `--question-column`."""

Flags = Mapping[str, tuple[Setting, Any]]
_REQUIRED = inspect.Parameter.empty

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
fit_app = typer.Typer(no_args_is_help=True, help="Fit a lens to a model. Run it again to resume.")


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


def _run(
    out: Annotated[str | None, Setting("The run folder; else runs/MODEL.", TEXT, "DIR")] = None,
    config: Annotated[
        str | None, Setting("Settings in TOML, which flags override.", TEXT, "FILE")
    ] = None,
    **settings: Any,
) -> None:
    """Think, read, score and report. Run it again to resume."""
    study = Study(**(read_config(config) if config else {}) | settings)
    _terminal().print_results(api.run(study, out))


def _report(
    runs: Annotated[
        list[str], Setting("One run folder, or several.", list_of(TEXT), "RUN...", is_argument=True)
    ],
    out: Annotated[
        str | None, Setting("For a comparison; else runs/comparison.", TEXT, "DIR")
    ] = None,
    **settings: Any,
) -> None:
    """Score and draw again, with no model; compare several runs."""
    if out and len(runs) == 1:
        raise typer.BadParameter("one run's report goes in its own folder.", param_hint="--out")
    if "pair_by_id" in settings and len(runs) == 1:
        raise typer.BadParameter("give two runs to pair.", param_hint="--pair-by-id")
    if "answers" in settings and len(runs) > 1:
        raise typer.BadParameter("correct one run at a time.", param_hint="--answers")
    if len(runs) == 1:
        _terminal().print_results(api.rescore(runs[0], **settings))
    else:
        _terminal().print_comparison(api.compare(runs, out, **settings))


def _peek(
    out: Annotated[str | None, Setting("Also write a page.", TEXT, "FILE")] = None, **settings: Any
) -> None:
    """Show one thought beside what each lens reads."""
    seen = api.peek(**settings)
    _terminal().print_peek(seen)
    if out:
        _terminal().print_path("Page", seen.save(out))


def _questions(
    as_json: Annotated[bool, Setting("One object a line.", SWITCH, flag="--json")] = False,
    model: Annotated[
        str | None, Setting("With --json, add each prompt as this model gets it.", TEXT, "ID|DIR")
    ] = None,
    questions: str | None = None,
    **settings: Any,
) -> None:
    """Show how a question file is read."""
    from forelens.console import notify

    found = forelens.load_questions(questions, **settings)
    if not as_json:
        _terminal().print_questions(found)
        return
    for note in found.notes:
        notify(note)
    chat = None
    if model:
        from forelens.model.loading import load_chat

        chat = load_chat(model)
    for each in found.questions:
        fields = {"id": each.id, "kind": each.kind, "question": each.text, "answer": each.answer}
        messages = [{"role": role, "content": content} for role, content in each.turns]
        prompt = {"prompt": chat.vocabulary.text(chat.prompt_ids(each))} if chat else {}
        typer.echo(json.dumps(fields | {"messages": messages} | prompt))


def _experiment(command: str, **settings: Any) -> None:
    _terminal().print_findings(api.COMMANDS[command](**settings), command)


def _fit(command: str, **settings: Any) -> None:
    lens = api.COMMANDS[command](**settings)
    for line in lens.summary():
        _terminal().print_line(line)
    _terminal().print_path("Lens", Path(settings["out"]))


def _terminal() -> Any:
    from forelens.report import terminal

    return terminal


def _add_command(
    group: typer.Typer, name: str, action: Callable[..., None], flags: Flags, about: str | None
) -> None:
    """`action` gets only the settings that were given, so that each keeps its own default."""

    def command(**values: Any) -> None:
        given = {key: value for key, value in values.items() if value not in (None, (), [])}
        roles = [role for role in COLUMN_ROLES if f"{role}_column" in given]
        if columns := {role: given.pop(f"{role}_column") for role in roles}:
            given["columns"] = columns
        parsers = {key: flags[key][0].values.parse for key in given}
        action(**given | {key: parse(given[key]) for key, parse in parsers.items() if parse})

    command.__signature__ = inspect.Signature(list(_parameters(flags)))  # type: ignore[attr-defined]
    group.command(name, help=(about or "").partition("\n")[0])(command)


def _parameters(flags: Flags) -> Iterator[inspect.Parameter]:
    for name, (setting, default) in flags.items():
        kind, about = setting.values.flag_type, setting.help
        if get_origin(kind) is list and not setting.is_argument:
            about += " Repeatable."
        if (
            isinstance(default, str | int | float | tuple)
            and default is not False
            and default != ()
        ):
            shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
            about += f"  [default: {shown}]"
        for each in [f"{role}_column" for role in COLUMN_ROLES] if name == "columns" else [name]:
            details: dict[str, Any] = {"help": about, "metavar": setting.metavar}
            flag = setting.flag or f"--{each.replace('_', '-')}"
            way = (
                typer.Argument(**details) if setting.is_argument else typer.Option(flag, **details)
            )
            yield inspect.Parameter(
                each,
                inspect.Parameter.KEYWORD_ONLY,
                default=_REQUIRED if default is _REQUIRED else None,
                annotation=Annotated[kind if default is _REQUIRED else kind | None, way],
            )


def _add_commands() -> None:
    of_a_file = {
        name: settings_of(Study)[name] for name in ("questions", "columns", "sheet", "encoding")
    }
    with_own_output: dict[str, tuple[Callable[..., None], Flags]] = {
        "run": (_run, settings_of(Study)),
        "report": (_report, settings_of(api.rescore) | settings_of(api.compare)),
        "peek": (_peek, settings_of(api.peek)),
        "questions": (_questions, of_a_file),
    }
    for name, (action, flags) in with_own_output.items():
        _add_command(app, name, action, settings_of(action) | dict(flags), action.__doc__)
    for name, call in api.COMMANDS.items():
        flags = dict(settings_of(call))
        if name.startswith("fit "):
            flags["out"] = flags["out"][0], _REQUIRED  # A command has nowhere else to put a lens.
            _add_command(fit_app, name.split()[1], partial(_fit, name), flags, call.__doc__)
        else:
            _add_command(app, name, partial(_experiment, name), flags, call.__doc__)
    app.add_typer(fit_app, name="fit")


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


def _exit(message: str, status: int = 1) -> NoReturn:
    from forelens.console import printable

    typer.echo(printable(message), err=True)
    sys.exit(status)


_add_commands()
