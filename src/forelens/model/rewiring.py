"""Swap the modules of a private copy for quicker ones that compute the same thing."""

from typing import Any

import torch
from torch import Tensor, nn

from forelens.model.anatomy import Anatomy
from forelens.model.device import discard, free_bytes, linear, packed, suits_onednn
from forelens.model.kernels import gated, rotate_heads, signed

_PLAIN_RMS_NORMS = {f"{name}RMSNorm" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")}


class PackedLinear(nn.Module):
    """One product in place of one or more `nn.Linear`s that take the same input."""

    def __init__(self, *originals: nn.Linear) -> None:
        super().__init__()
        weights: tuple[Tensor, ...] = tuple(each.weight for each in originals)
        self.packed_weight = packed(torch.cat(weights) if len(weights) > 1 else weights[0])
        biases: list[Tensor] = [each.bias for each in originals if each.bias is not None]
        self.bias = torch.cat(biases) if biases else None
        self.sizes = [each.out_features for each in originals]
        self.weight = weights[0]  # Some models look it up.

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.packed_weight, self.bias)


class SideBySide(nn.Module):
    """`PackedLinear` for a GPU, where no weight is copied: each product fills its own columns."""

    def __init__(self, *originals: nn.Linear) -> None:
        super().__init__()
        self.parts = [(each.weight.T, each.bias) for each in originals]
        self.sizes = [each.out_features for each in originals]

    def forward(self, inputs: Tensor) -> Tensor:
        """`inputs` are [token, 1, width]."""
        inputs, outputs = inputs[:, 0], inputs.new_empty(len(inputs), sum(self.sizes))
        for (weight, bias), part in zip(self.parts, outputs.split(self.sizes, 1), strict=True):
            if bias is None:
                torch.mm(inputs, weight, out=part)
            else:
                torch.addmm(bias, inputs, weight, out=part)
        return outputs[:, None]


class FusedNorm(nn.Module):
    """An RMS norm in one call."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight = original.weight
        self._arguments = (self.weight.shape, self.weight, original.variance_epsilon)

    def forward(self, states: Tensor) -> Tensor:
        return torch.rms_norm(states, *self._arguments)


class FusedBlock(nn.Module):
    """A pre-norm block with a gated MLP, in four products. It runs over a paged KV cache only."""

    def __init__(self, block: Any, config: Any, pack: Any) -> None:
        super().__init__()
        attention, mlp = block.self_attn, block.mlp
        self.layer, self.scaling = attention.layer_idx, attention.scaling
        self.heads = config.num_attention_heads, config.num_key_value_heads
        # Other families ignore a window in their config, or apply it to some layers.
        windowed = config if config.model_type == "mistral" else attention
        self.sliding_window = getattr(windowed, "sliding_window", None)
        self.rotates = getattr(attention, "use_rope", True)
        # Plain functions, as calling a module costs more than a small model's norm.
        self.before_attention = FusedNorm(block.input_layernorm).forward
        self.before_mlp = FusedNorm(block.post_attention_layernorm).forward
        head_norms = [getattr(attention, n) for n in ("q_norm", "k_norm") if hasattr(attention, n)]
        self.head_gains = [norm.weight for norm in head_norms]
        self.epsilon = config.rms_norm_eps
        self.query_key_value = pack(attention.q_proj, attention.k_proj, attention.v_proj).forward
        self.attention_out = pack(attention.o_proj).forward
        self.gate_and_up = pack(mlp.gate_proj, mlp.up_proj).forward
        self.down = pack(mlp.down_proj).forward

    def forward(
        self, states: Tensor, *, position_embeddings: Any, paged_steps: Any, **_: Any
    ) -> Tensor:
        """`states` are [token, 1, width]."""
        heads, key_heads = self.heads
        step = paged_steps[states.device]
        projected = self.query_key_value(self.before_attention(states))
        projected = projected.view(len(states), heads + 2 * key_heads, -1)
        both, values = projected.split_with_sizes([heads + key_heads, key_heads], 1)
        if self.rotates:
            cosine, sine = step.rotation = step.rotation or signed(position_embeddings, step.dtype)
            both = rotate_heads(both, cosine, sine, self.head_gains, heads, self.epsilon)
        queries, keys = both.split_with_sizes(self.heads, 1)
        attended = step.attend(self.layer, queries, keys, values, self.scaling, self.sliding_window)
        states = self.attention_out(attended.to(states.dtype).view(len(states), 1, -1)).add_(states)
        return self.down(gated(self.gate_and_up(self.before_mlp(states)))).add_(states)


class Rewiring:
    """The changes made to one private copy, for inference.

    Modules that carry hooks, the user's or those that move tensors between devices, stay.
    """

    def __init__(self, anatomy: Anatomy, owner: nn.Module | None) -> None:
        """`owner` is the copied model, if it may give up the weights that are packed."""
        self._anatomy, self._originals = anatomy, {}
        # An unknown architecture may use a projection's weight for something else as well.
        if owner is not None and anatomy.routes.paged_cache:
            self._originals = dict(zip(anatomy.network.modules(), owner.modules(), strict=True))
        self._given_up: list[tuple[PackedLinear, list[Any]]] = []
        weight_bytes = sum(weight.nbytes for weight in anatomy.blocks.parameters())
        self._has_room = bool(self._originals) or 2 * weight_bytes < free_bytes(torch.device("cpu"))

    def apply(self, *, fuse_blocks: bool) -> None:
        anatomy = self._anatomy
        for layer, block in enumerate(anatomy.blocks):
            if fuse_blocks and self._can_fuse(block):
                pack = SideBySide if next(block.parameters()).is_cuda else self._pack
                anatomy.blocks[layer] = FusedBlock(block, anatomy.config, pack)
                continue
            for parent in list(block.modules()):
                for name, child in parent.named_children():
                    if self._can_pack(child):
                        setattr(parent, name, self._pack(child))
                    elif type(child).__name__ in _PLAIN_RMS_NORMS and not _is_hooked(child):
                        setattr(parent, name, FusedNorm(child))

    def restore_weights(self) -> None:
        """Give the owner back its plain weights."""
        while self._given_up:
            joined, originals = self._given_up[-1]
            weights = joined.packed_weight.to_dense().split(joined.sizes)
            for original, weight in zip(originals, weights, strict=True):
                original.weight.data = weight.clone() if len(weights) > 1 else weight
            self._given_up.pop()  # Only now, or an interruption would lose the weight.

    def _can_pack(self, module: Any) -> bool:
        return _is_plain(module) and self._has_room and suits_onednn(module.weight)

    def _can_fuse(self, block: nn.Module) -> bool:
        projections = [part for name, part in block.named_modules() if name.endswith("_proj")]
        return (
            self._anatomy.routes.gated_pre_norm
            and self._anatomy.config.hidden_act == "silu"
            and all(self._can_pack(p) or (_is_plain(p) and p.weight.is_cuda) for p in projections)
            and not any(map(_is_hooked, block.modules()))
        )

    def _pack(self, *linears: Any) -> PackedLinear:
        joined = PackedLinear(*linears)
        if self._originals:
            originals: list[Any] = [self._originals[each] for each in linears]
            self._given_up.append((joined, originals))
            for copy, original in zip(linears, originals, strict=True):
                discard(copy.weight)
                copy.weight.data = original.weight.data = copy.weight.new_empty(0)
        return joined


def _is_plain(module: Any) -> bool:
    unquantised = type(module) is nn.Linear and type(module.weight) is nn.Parameter
    return unquantised and not _is_hooked(module)


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
