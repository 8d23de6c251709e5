"""The `text` baseline: what can be foreseen from the words so far, with no state of the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from forelens.model.device import float32_linear
from forelens.model.model import Model
from forelens.scoring.words import words_of

# In each mean, a content token's weight falls by a factor of e over this many tokens.
DECAY_TOKENS = (6, 48)
POSITIONS_AT_ONCE = 512


@dataclass(eq=False)
class TextBaseline:
    """An affine map from `text_features` to the last block's space."""

    matrix: Tensor
    bias: Tensor

    @torch.no_grad()
    def states(
        self, model: Model, texts: Sequence[Sequence[int]], positions: Sequence[Sequence[int]]
    ) -> Tensor:
        """[position, width], for the texts' positions end to end."""
        device = model.head.device
        self.matrix, self.bias = self.matrix.to(device), self.bias.to(device)
        parts = [text_features(model, *each) for each in zip(texts, positions, strict=True)]
        return float32_linear(torch.cat(parts).to(device), self.matrix) + self.bias


@torch.no_grad()
def text_features(model: Model, ids: Sequence[int], positions: Sequence[int]) -> Tensor:
    """[position, 3 · width]: input embeddings, each of unit length.

    They are the content tokens' mean over the short and the long past, and the token's own.
    """
    embeddings = model.anatomy.network.get_input_embeddings().weight
    tokens = torch.tensor(ids, device=model.device)
    is_content = torch.from_numpy(words_of(model.chat.vocabulary).content_mask(ids))
    content_at = is_content.nonzero()[:, 0].to(model.device)
    content, parts = embeddings[tokens[content_at]].float(), []
    for at in torch.tensor(positions, device=model.device).split(POSITIONS_AT_ONCE):
        # The scale is lost with the length, so a softmax keeps old words from underflowing.
        scores = torch.where(content_at <= at[:, None], content_at, -torch.inf)
        means = [(scores / decay).softmax(-1).nan_to_num_() @ content for decay in DECAY_TOKENS]
        blocks = torch.stack([*means, embeddings[tokens[at]].float()], 1)
        parts.append(functional.normalize(blocks, dim=-1).flatten(1))
    return torch.cat(parts)
