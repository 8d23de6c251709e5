"""Edits over a whole text in one parallel pass, with no cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forelens.models.editor import Aim, Editor
from forelens.models.edits import Edit
from forelens.models.head import require_finite
from forelens.models.memory import fitting_count
from forelens.models.model import Model


@torch.no_grad()
def edited_pass(model: Model, ids: Sequence[int], edits: Sequence[Edit | None]) -> Tensor:
    """The final norm's output [edit, position, width]. `edits` are as those of a `Job`."""
    length = len(ids)
    edited = [set(edit.positions if edit else ()) for edit in edits]

    def aim(slot: int, position: int) -> Aim:
        edit = edits[slot]
        if edit is None or position not in edited[slot]:
            return Aim()
        clean = edits.index(None) * length + position if edit.clamps else 0
        leader = -1 if edit.as_large_as is None else edit.as_large_as * length + position
        return Aim(slot, True, clean, leader)

    slots = range(len(edits))
    editor = Editor(model, filter(None, edits), len(edits), len(edits) * length)
    editor.load(slots, edits)
    editor.aim([aim(slot, position) for slot in slots for position in range(length)])
    with model.anatomy.hooked(editor.layers, editor):
        return model.forward(model.padded([ids] * len(edits)))


@torch.no_grad()
def edited_log_probs(model: Model, ids: Sequence[int], edits: Sequence[Edit | None]) -> Tensor:
    """[edit, position]: the log probability of each token after the first."""
    normed = edited_pass(model, ids[:-1], edits)
    following = torch.tensor(ids[1:], device=model.head.device)[:, None]
    rows = fitting_count(model.head.device, 12 * model.head.tokens, most=256)

    def scored(states: Tensor, tokens: Tensor) -> Tensor:
        return model.head.next_token_logits(states).log_softmax(-1).gather(1, tokens)[:, 0]

    each = [torch.cat(list(map(scored, row.split(rows), following.split(rows)))) for row in normed]
    log_probs = torch.stack(each).cpu()
    require_finite(log_probs)
    return log_probs
