"""From states to tokens: logits = cap(scale · (W · norm(h) + b)), in fp32.

Ranking a whole vocabulary is nearly all the cost of reading. `Head.best` screens it in bfloat16,
rescores a short list in fp32, and lengthens the list for any row where it may have been too short.
"""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor

from forelens.errors import ModelError
from forelens.model.anatomy import Anatomy
from forelens.model.device import (
    has_bfloat16,
    linear,
    packed,
    retry_smaller,
    rows_that_fit,
    widens_products,
)
from forelens.model.kernels import chosen_products
from forelens.model.ranking import Ranking, largest, ranked, ranked_distinct

# A short list for the best k has 3k / 2 tokens, and this many more.
SPARE_CANDIDATES = 17
# How many of the likeliest next tokens are rescored, where the others stay in bfloat16.
RESCORED = 32
# How many times its worst seen error the screen is assumed to have made on an unseen token.
ERROR_MARGIN = 2
VOCABULARY_CHUNK = 16384
CACHED_SCORES = 2**20


class WordList(NamedTuple):
    """Asks for the best `length` words, a word ranking as its best token."""

    length: int
    word_of: Tensor
    """[token]: the id of its word."""
    mask: Tensor
    """[token]: 0, or −∞ for a token whose word is not to be listed."""


class Head:
    """The model's final norm and unembedding."""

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
        self.scale = (getattr(config, "logit_scale", None) or 1) / getattr(
            config, "logits_scaling", 1
        )
        self.cap = getattr(config, "final_logit_softcapping", None)

    def normalise(self, states: Tensor) -> Tensor:
        return self._norm(states.to(self.device, torch.float32)).to(self.device)

    def logits(self, states: Tensor) -> Tensor:
        """[row, token] from residual states [row, width]."""
        return self.finish(self._project(self.normalise(states)))

    def next_token_logits(self, normed: Tensor, also: Tensor | None = None) -> Tensor:
        """Logits from the final norm's output, as exact as sampling and scoring need them.

        For a bfloat16 model on a CPU, the likeliest tokens and the one in `also` [row] are exact,
        and the rest are rounded as the model's own head rounds them.
        """
        normed = normed.to(self.device)
        if widens_products(self.weight):
            scores = torch.mm(
                normed.to(self.weight), self._padded_weight.T, out_dtype=torch.float32
            )
            scores = scores[:, : self.tokens]
            return self.finish(scores if self.bias is None else scores + self.bias)
        if self.weight.dtype != torch.bfloat16 or self._screen_weight is None:
            return self.finish(self._project(normed.float()))
        screened = self._screen(normed)
        ids = largest(screened, RESCORED)[1]
        ids = ids if also is None else torch.cat([ids, also[:, None]], 1)
        exact = chosen_products(normed.float(), self.weight, ids)
        return self.finish(screened.float().scatter_(1, ids, exact))

    def log_probs(self, normed: Tensor, tokens: Sequence[int]) -> list[float]:
        """Of each row's token, given the output of the model's own final norm."""
        rows = rows_that_fit(self.device, 12 * self.tokens, 48 if self.weight.is_cpu else 1024)
        found = []
        wanted = torch.tensor(tokens, device=self.device)
        for some, ids in zip(normed.split(rows), wanted.split(rows), strict=True):
            found.append(self.next_token_logits(some, ids).log_softmax(-1).gather(1, ids[:, None]))
        require_finite(log_probs := torch.cat(found))
        return log_probs[:, 0].tolist()

    def finish(self, scores: Tensor) -> Tensor:
        """Scale and cap the head's plain output."""
        scores = scores if self.scale == 1 else scores * self.scale
        return torch.tanh(scores / self.cap) * self.cap if self.cap else scores

    def top(self, states: Tensor, k: int) -> Ranking:
        """`best` for residual states."""
        return self.best(self.normalise(states), k)

    def best(self, normed: Tensor, k: int) -> Ranking:
        """The `k` best logits and their ids, ranked as in fp32; ties go to lower ids."""
        return self.rankings(normed, k)[0]

    def rankings(self, normed: Tensor, k: int, words: WordList | None = None) -> list[Ranking]:
        """`best`, and then the best `words`, from one product with the vocabulary."""
        normed = normed.to(self.device, torch.float32)

        def in_chunks(rows: int) -> list[list[Ranking]]:
            return [self._rankings(chunk, k, words) for chunk in normed.split(rows)]

        # On a CPU, logits that stay in the cache matter more than a long product.
        most = 120 if self.device.type == "cpu" else 4096
        chunks = retry_smaller(in_chunks, rows_that_fit(self.device, 8 * self.tokens, most))
        found = [map(torch.cat, zip(*parts, strict=True)) for parts in zip(*chunks, strict=True)]
        return [Ranking(self.finish(require_finite(scores)), ids) for scores, ids in found]

    def ranks(self, normed: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Ranks from 1 and log probabilities [row, word], in fp32 over the whole vocabulary.

        `words` is [row, word, spelling], in token ids. A word counts as its best spelling.
        """
        normed, words = normed.to(self.device, torch.float32), words.to(self.device)
        scores = chosen_products(normed, self.weight, words.flatten(1)).view(words.shape)
        own, spelling = (scores if self.bias is None else scores + self.bias[words]).max(-1)
        token = words.gather(2, spelling[:, :, None])[:, :, 0]
        above, totals = torch.zeros_like(own), []
        # The head goes by in parts, each converted once for all rows and used while it is cached.
        size = CACHED_SCORES // len(normed) + 1 if self.device.type == "cpu" else VOCABULARY_CHUNK
        size = min(VOCABULARY_CHUNK, -(-size // 256) * 256)
        for start in range(0, self.tokens, size):
            part = slice(start, start + size)
            bias = None if self.bias is None else self.bias[part]
            scores = linear(normed, self.weight[part].float(), bias)
            # Two products may round a token's own logit differently.
            at = ((token >= start) & (token < part.stop)).nonzero(as_tuple=True)
            scores[at[0], token[at] - start] = own[at]
            higher = torch.empty_like(scores)  # Floats are summed far faster than truths.
            for word in range(words.shape[1]):
                above[:, word] += torch.gt(scores, own[:, word, None], out=higher).sum(1)
            peak = (scores := self.finish(scores)).amax(1)
            totals.append(scores.sub_(peak[:, None]).exp_().sum(1).log_() + peak)
        log_probs = self.finish(own) - torch.stack(totals).logsumexp(0)[:, None]
        require_finite(log_probs)
        return above.long() + 1, log_probs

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
        native = self.weight.is_mps and self.weight.dtype == torch.bfloat16
        if not (native or has_bfloat16(self.device)) or self.bias is not None:
            return None
        return packed(self._padded_weight.bfloat16())

    def _project(self, normed: Tensor) -> Tensor:
        if self.weight.dtype == torch.float32:
            weight = self.weight if normed.requires_grad else self._packed_weight
            return linear(normed, weight, self.bias)
        parts = [linear(normed, rows.float()) for rows in self.weight.split(VOCABULARY_CHUNK)]
        return torch.cat(parts, -1) + (0 if self.bias is None else self.bias)

    def _screen(self, normed: Tensor) -> Tensor:
        assert self._screen_weight is not None
        return linear(normed.bfloat16(), self._screen_weight)[:, : self.tokens]

    def _rankings(self, normed: Tensor, k: int, words: WordList | None) -> list[Ranking]:
        rough = self._project(normed) if self._screen_weight is None else self._screen(normed)
        found = [self._ranking(normed, rough, k)]
        if words is not None:
            masked = rough.add_(words.mask.to(rough.dtype))
            found.append(self._ranking(normed, masked, words.length, words))
        return found

    def _ranking(
        self, normed: Tensor, rough: Tensor, k: int, words: WordList | None = None, listed: int = 0
    ) -> Ranking:
        """From a short list of `listed` tokens by their `rough` scores, which may be exact."""
        listed = listed or 3 * k // 2 + SPARE_CANDIDATES
        if rough.dtype != torch.float32 and 8 * listed > self.tokens:
            rough = self._project(normed) + (0 if words is None else words.mask)
        seen, ids = largest(rough, listed)
        exact = seen if seen.dtype == torch.float32 else chosen_products(normed, self.weight, ids)
        error = (exact - seen).nan_to_num_(posinf=0).abs_().amax(-1)
        if words is None:
            found = ranked(exact, ids, k)
        else:
            found = ranked_distinct(exact + words.mask[ids], words.word_of[ids], k)
        if listed >= self.tokens:
            return found
        doubtful = (found.scores[:, -1] <= seen.amin(-1) + ERROR_MARGIN * error).nonzero()[:, 0]
        if len(doubtful):
            again = self._ranking(normed[doubtful], rough[doubtful], k, words, 3 * listed)
            found.scores[doubtful], found.ids[doubtful] = again
        return found


def require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ModelError(
            "The model or a lens gave values that are not finite. If the dtype is float16, use "
            "--dtype float32, or bfloat16 where the device has it; otherwise check the lens and "
            "any edit."
        )
    return values
