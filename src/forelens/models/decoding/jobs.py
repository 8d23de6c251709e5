"""What the decoding loop is asked for, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from forelens.errors import SettingsError
from forelens.models.anatomy import StateHook
from forelens.models.edits import Edit
from forelens.records import Ending


@dataclass(frozen=True)
class Job:
    """One prompt, continued once for each edit. The branches share a prefix and random numbers."""

    prompt_ids: Sequence[int]
    max_new_tokens: int = 0
    seed: int = 0
    edits: Sequence[Edit | None] = (None,)
    score_from: int | None = None
    """Record the log probability of each prompt token from this position on."""
    live_from: int | None = None
    """The first position that a `LiveEdit` acts on; by default the prompt's last."""
    begun: Sequence[Sequence[int]] = ()
    """What each branch had written before an interruption."""

    def __post_init__(self) -> None:
        if not self.prompt_ids:
            raise SettingsError("The prompt is empty. Give at least one token.")
        for edit in self.edits:
            if edit is not None and edit.clamps:
                if None not in self.edits:
                    raise ValueError("A swap needs an unedited branch to take its values from.")
                if edit.positions and edit.positions[-1] >= len(self.prompt_ids):
                    raise SettingsError(
                        "A swap is clamped to the unedited run, so it can act only on the given "
                        f"text: positions 0 to {len(self.prompt_ids) - 1}."
                    )


@dataclass
class Branch:
    output_ids: list[int] = field(default_factory=list)
    """With the stop token, if one ended it."""
    log_probs: list[float] = field(default_factory=list)
    ending: Ending | None = None
    """None while it is running."""


class LiveEdit(Protocol):
    """An edit that is worked out afresh at every step, with an unedited twin to look at."""

    @property
    def layers(self) -> Sequence[int]: ...

    def label(self, job: int) -> str:
        """Names what is done to this job, so that its text is never taken for another's."""

    def step(self, jobs: Sequence[int], twin: Tensor) -> StateHook:
        """The hook for one step, given each token's job index and unedited final norm's output."""
