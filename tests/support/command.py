"""Run the `forelens` command as a user would."""

import contextlib
import io
import os
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

from forelens.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def forelens(*arguments):
    """In this process, which spares importing torch again."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["forelens", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            return Outcome(exit.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def forelens_process(*arguments, cwd=None, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "forelens", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
        check=False,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)
