"""`forelens peek` and `forelens questions`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, echo

import forelens as fl
from forelens.cli import options as flag
from forelens.cli.options import given, named_columns
from forelens.escaping import printable


def peek(
    context: Context,
    text: Annotated[str, Argument(help="The question.")],
    track: Annotated[
        list[str] | None, Option(metavar="WORD", help="Follow this word's rank. Repeatable.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Also write a page.")] = None,
    model: flag.Model = None,
    lenses: flag.Lenses = None,
    seed: flag.Seed = None,
    max_new_tokens: flag.MaxNewTokens = None,
    temperature: flag.Temperature = None,
    top_p: flag.TopP = None,
    top_k: flag.TopK = None,
    markers: flag.Markers = None,
    revision: flag.Revision = None,
    device: flag.Device = None,
    dtype: flag.Dtype = None,
    trust_remote_code: flag.TrustRemoteCode = None,
) -> None:
    """Show one thought beside what each lens reads."""
    from forelens.report.terminal import print_peek

    seen = fl.peek(**given(**context.params | {"out": None}))
    print_peek(seen)
    if out:
        echo(printable(f"Page: {seen.save(out)}"))


def questions(
    context: Context,
    file: flag.QuestionFile = None,
    as_json: Annotated[bool, Option("--json", help="One object a line.")] = False,
    question_column: flag.Column = None,
    answer_column: flag.Column = None,
    id_column: flag.Column = None,
    kind_column: flag.Column = None,
    choices_column: flag.Column = None,
    context_column: flag.Column = None,
    sheet: flag.Sheet = None,
) -> None:
    """Show how a question file is read."""
    found = fl.load_questions(file, columns=named_columns(dict(context.params)), sheet=sheet)
    if not as_json:
        from forelens.report.terminal import print_questions

        print_questions(found)
        return
    from forelens.progress import notify

    for note in found.notes:
        notify(note)
    for each in found.questions:
        fields = {"id": each.id, "kind": each.kind, "question": each.text, "answer": each.answer}
        echo(json.dumps(fields))
