"""From states to tokens: logits = cap(scale · (W · norm(h) + b)), in fp32.

Ranking a whole vocabulary is nearly all the cost of reading. `Head.top` screens it in bfloat16,
rescores a short list in fp32, and redoes in full any row whose list may have been too short.
"""

import copy
from functools import cached_property

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor

from forelens.errors import ModelError
from forelens.models.anatomy import Anatomy
from forelens.models.kernels import has_bfloat16, linear, packed, product_in_float32
from forelens.models.memory import fitting_count, shrinking

GROUP = 128
SHORT_LIST = 32
# How many times its worst seen error the screen is assumed to have made on an unseen token.
ERROR_MARGIN = 2
VOCABULARY_CHUNK = 16384


class Head:
    def __init__(self, anatomy: Anatomy, tokens: int) -> None:
        """Rows of the head past the tokenizer's `tokens` are padding, and are never ranked."""
        self.weight = anatomy.head.weight[:tokens]
        # A GPU multiplies far faster by a round number of rows, so products keep the padding.
        self._padded_weight = anatomy.head.weight
        bias = anatomy.head.bias
        self.bias = None if bias is None else bias[:tokens].float()
        self.device = self.weight.device
        self.tokens, self.width = self.weight.shape
        # In a model spread over devices, the norm's hook would send states away from the copy.
        norm = remove_hook_from_module(copy.deepcopy(anatomy.norm))
        self._norm = norm.to(self.device, torch.float32)
        config = anatomy.config
        self._scale = (getattr(config, "logit_scale", None) or 1) / getattr(
            config, "logits_scaling", 1
        )
        self._cap = getattr(config, "final_logit_softcapping", None)

    def normalise(self, states: Tensor) -> Tensor:
        return self._norm(states.to(self.device, torch.float32)).to(self.device)

    def logits(self, states: Tensor) -> Tensor:
        """[row, token] from residual states [row, width]."""
        return self.finish(self._project(self.normalise(states)))

    def next_token_logits(self, normed: Tensor) -> Tensor:
        """Logits from the output of the model's own final norm, which is in the model's dtype."""
        normed = normed.to(self.device)
        if not (normed.is_cuda and normed.dtype == self.weight.dtype):
            return self.finish(self._project(normed.float()))
        scores = product_in_float32(normed, self._padded_weight.T)[:, : self.tokens]
        return self.finish(scores if self.bias is None else scores + self.bias)

    def finish(self, scores: Tensor) -> Tensor:
        """Scale and cap the head's plain output."""
        scores = scores if self._scale == 1 else scores * self._scale
        return torch.tanh(scores / self._cap) * self._cap if self._cap else scores

    def top(self, states: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` best logits and their ids [row, k], ranked as in fp32; ties go to lower ids."""

        def in_chunks(rows: int) -> list[tuple[Tensor, Tensor]]:
            return [self._top(self.normalise(chunk), k) for chunk in states.split(rows)]

        # On a CPU, logits that stay in the cache matter more than a long product.
        most = 128 if self.device.type == "cpu" else 4096
        bytes_each = 6 * self.tokens + 6 * SHORT_LIST * self.width
        chunks = shrinking(in_chunks, fitting_count(self.device, bytes_each, most))
        scores, ids = (torch.cat(part) for part in zip(*chunks, strict=True))
        require_finite(scores)
        return self.finish(scores), ids

    def gained_rows(self, ids: Tensor) -> Tensor:
        """The head's rows times the final norm's gain: what a token reads from the last state."""
        return self.weight[ids.to(self.device)].float() * self._gain

    @cached_property
    def _gain(self) -> Tensor:
        # Alternating signs have mean 0 and norm to themselves, whichever way the gain is stored.
        signs = 1.0 - 2.0 * (torch.arange(self.width, device=self.device) % 2)
        plus, minus = self.normalise(1e3 * torch.stack([signs, -signs]))
        return (plus - minus) / 2 * signs

    @cached_property
    def _packed_weight(self) -> Tensor:
        return packed(self.weight)

    @cached_property
    def _screen_weight(self) -> Tensor | None:
        if not has_bfloat16(self.device) or self.tokens <= SHORT_LIST or self.bias is not None:
            return None
        return packed(self._padded_weight.bfloat16())

    def _project(self, normed: Tensor) -> Tensor:
        if self.weight.dtype == torch.float32:
            weight = self.weight if normed.requires_grad else self._packed_weight
            return linear(normed, weight, self.bias)
        parts = [linear(normed, rows.float()) for rows in self.weight.split(VOCABULARY_CHUNK)]
        return torch.cat(parts, -1) + (0 if self.bias is None else self.bias)

    def _top(self, normed: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if self._screen_weight is None or k >= SHORT_LIST:
            return ranked(*largest(self._project(normed), k + SHORT_LIST), k)
        screened = linear(normed.bfloat16(), self._screen_weight)[:, : self.tokens]
        rough, ids = largest(screened, SHORT_LIST)
        exact = torch.bmm(self.weight[ids].float(), normed[:, :, None]).squeeze(-1)
        scores, ids = ranked(exact, ids, k)
        error = (exact - rough).abs().amax(-1)
        doubtful = scores[:, -1] <= rough[:, -1] + ERROR_MARGIN * error
        if doubtful.any():
            in_full = largest(self._project(normed[doubtful]), SHORT_LIST)
            scores[doubtful], ids[doubtful] = ranked(*in_full, k)
        return scores, ids


def largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k)`, searching only the groups of 128 that have the `k` largest maxima."""
    rows, tokens = scores.shape
    groups, whole = tokens // GROUP, tokens // GROUP * GROUP
    if groups < 4 * k:
        return scores.topk(min(k, tokens))
    maxima = scores[:, :whole].unflatten(1, (groups, GROUP)).amax(-1)
    starts = maxima.topk(k, sorted=False).indices * GROUP
    ids = (starts[:, :, None] + torch.arange(GROUP, device=scores.device)).flatten(1)
    ids = torch.cat([ids, torch.arange(whole, tokens, device=scores.device).expand(rows, -1)], 1)
    best = scores.gather(1, ids).topk(k)
    return best.values, ids.gather(1, best.indices)


def ranked(scores: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best `k` of these candidates, with ties going to the lower id."""
    ids, by_id = ids.sort(-1)
    scores, order = scores.gather(1, by_id).sort(dim=-1, descending=True, stable=True)
    return scores[:, :k], ids.gather(1, order[:, :k])


def require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise ModelError(
            "The model or a lens gave values that are not finite. If the dtype is float16, use "
            "--dtype bfloat16 or float32; otherwise check the lens and any edit."
        )
