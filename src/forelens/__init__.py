"""Test whether a reasoning model holds words before it writes them.

Names are imported on first use, so that opening a finished run loads no torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forelens.errors import ForelensError
    from forelens.lenses.interface import Lens
    from forelens.lenses.loading import load_lens
    from forelens.lenses.saving import save_lens
    from forelens.models.loading import load_model
    from forelens.pipeline.fitting import fit_jacobian, fit_tuned
    from forelens.pipeline.peeking import peek
    from forelens.pipeline.reporting import compare, rescore
    from forelens.pipeline.running import run
    from forelens.pipeline.stages import generate, read
    from forelens.pipeline.steerer import Steerer
    from forelens.pipeline.steering import steer
    from forelens.pipeline.thinking import thinking
    from forelens.questions import load_questions
    from forelens.records import Question, Trace
    from forelens.report import Results
    from forelens.study import Study

# Huge pages halve the time that a large model takes to load on a CPU, and quicken each step. torch
# has no call for them, and reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

_PUBLIC = {
    "errors": ["ForelensError"],
    "lenses.interface": ["Lens"],
    "lenses.loading": ["load_lens"],
    "lenses.saving": ["save_lens"],
    "models.loading": ["load_model"],
    "pipeline.steerer": ["Steerer"],
    "pipeline.fitting": ["fit_jacobian", "fit_tuned"],
    "pipeline.peeking": ["peek"],
    "pipeline.reporting": ["compare", "rescore"],
    "pipeline.running": ["run"],
    "pipeline.stages": ["generate", "read"],
    "pipeline.steering": ["steer"],
    "pipeline.thinking": ["thinking"],
    "questions": ["load_questions"],
    "records": ["Question", "Trace"],
    "report": ["Results"],
    "study": ["Study"],
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names}

__all__ = sorted(_MODULE_OF)
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'forelens' has no attribute {name!r}")
    return getattr(import_module(f"forelens.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
