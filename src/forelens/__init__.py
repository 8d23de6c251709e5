"""Test whether a reasoning model holds words before it writes them."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from forelens import api
from forelens.api import *  # noqa: F403
from forelens.errors import ForelensError
from forelens.records import Question, Trace, Verdict
from forelens.settings import Study

if TYPE_CHECKING:
    from forelens.lenses.catalog import load_lens
    from forelens.lenses.files import save_lens
    from forelens.lenses.lens import FittedLens, Lens
    from forelens.model.loading import load_model
    from forelens.model.model import Model
    from forelens.pipeline.steerer import Steerer
    from forelens.questions import load_questions
    from forelens.report.comparison import Comparison
    from forelens.report.peek import Peek
    from forelens.report.results import Results

# Huge pages halve the time that a large model takes to load on a CPU, and quicken each step. torch
# has no call for them, and reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# These are imported on first use, as most of them load torch.
_MODULES = {
    "lenses.catalog": ["load_lens"],
    "lenses.files": ["save_lens"],
    "lenses.lens": ["FittedLens", "Lens"],
    "model.loading": ["load_model"],
    "model.model": ["Model"],
    "pipeline.steerer": ["Steerer"],
    "questions": ["load_questions"],
    "report.comparison": ["Comparison"],
    "report.peek": ["Peek"],
    "report.results": ["Results"],
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}

__all__ = ["ForelensError", "Question", "Study", "Trace", "Verdict"]
__all__ += [*api.__all__, *_MODULE_OF]
__version__ = "0.3.0"


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'forelens' has no attribute {name!r}")
    return getattr(import_module(f"forelens.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
