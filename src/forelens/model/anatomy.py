"""Where transformers keeps a model's blocks, final norm and head."""

import copy
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from forelens.errors import ModelError
from forelens.model.device import has_bfloat16

StateHook = Callable[[int, Tensor], Tensor | None]
"""Takes a layer and its states [row, position, width]; may return states to go on with."""

UNGROUPED_ATTENTION = "forelens_ungrouped"

_BLOCKS = ("layers", "h", "blocks")
_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "embedding_norm")


@dataclass(frozen=True)
class Routes:
    """The fast paths that an architecture is known to suit. Each is still checked before use."""

    paged_cache: bool = False
    cuda_graphs: bool = False
    gated_pre_norm: bool = False
    """Its blocks are laid out as Llama's, so they can be fused, and differentiated by formula."""
    longest_batched: float = math.inf
    """A longer text changes how every row of its batch is rotated, so it goes by itself."""


_GATED_PRE_NORM = Routes(paged_cache=True, cuda_graphs=True, gated_pre_norm=True)
_DENSE = Routes(paged_cache=True, cuda_graphs=True)
_EXPERTS = Routes(paged_cache=True)
ROUTES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3"), _GATED_PRE_NORM),
    **dict.fromkeys(("gemma2", "gemma3_text", "gpt2", "gpt_neox", "olmo3"), _DENSE),
    **dict.fromkeys(("gpt_oss", "mixtral", "qwen3_moe"), _EXPERTS),
}


class Anatomy:
    """The parts of a private copy of a model.

    The copy shares the weights, so it costs no memory, and it can be hooked and rewired without
    touching the user's own object.
    """

    def __init__(self, network: Any) -> None:
        self.network = _copy_sharing_weights(network).eval()
        self.config = self.network.config.get_text_config(decoder=True)
        self.routes = _routes_for(self.config)
        self.decoder, self.blocks, self.norm = self._find_stack()
        self.block_devices = [next(block.parameters()).device for block in self.blocks]
        self.head: nn.Linear = self.network.get_output_embeddings()
        if getattr(self.config, "attn_logit_softcapping", None):
            # The default kernel leaves the cap out.
            self.config._attn_implementation = "eager"
        elif self.config._attn_implementation == "sdpa" and _lacks_flash_attention(self.network):
            self.config._attn_implementation = UNGROUPED_ATTENTION

    @property
    def device(self) -> torch.device:
        """Where token ids go in."""
        return self.network.get_input_embeddings().weight.device

    @property
    def window(self) -> int | None:
        """The sliding window, if any layer has one."""
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"]
        return (
            getattr(self.config, "sliding_window", None) if "sliding_attention" in kinds else None
        )

    @contextmanager
    def with_window(self, tokens: int) -> Iterator[None]:
        """Narrow any sliding window, so that a short probe reaches past it."""
        holders = [self.config, *self.network.modules()]
        wide = [(e, n) for e in holders if (n := vars(e).get("sliding_window") or 0) > tokens]
        for holder, _ in wide:
            holder.sliding_window = tokens
        try:
            yield
        finally:
            for holder, usual in wide:
                holder.sliding_window = usual

    @contextmanager
    def hooked(self, layers: Iterable[int], hook: StateHook) -> Iterator[None]:
        """Pass the output of each of these blocks through `hook`."""

        def on_output(layer: int, _block: nn.Module, _inputs: Any, output: Any) -> Any:
            bare = isinstance(output, Tensor)
            states = hook(layer, output if bare else output[0])
            return states if bare or states is None else (states, *output[1:])

        with ExitStack() as hooks:
            for layer in layers:
                handle = self.blocks[layer].register_forward_hook(partial(on_output, layer))
                hooks.enter_context(handle)
            yield

    @contextmanager
    def ending_at(self, layer: int) -> Iterator[None]:
        """Leave out the blocks after this one, for a pass that only reads."""
        later = list(self.blocks[layer + 1 :])
        del self.blocks[layer + 1 :]
        try:
            yield
        finally:
            self.blocks.extend(later)

    @contextmanager
    def attending_with(self, implementation: str) -> Iterator[None]:
        usual = self.config._attn_implementation
        self.config._attn_implementation = implementation
        try:
            yield
        finally:
            self.config._attn_implementation = usual

    def refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"forelens can't read {type(self.network).__name__} ({self.config.model_type}) "
            f"correctly: {reason}. Use a model of another architecture."
        )

    def _find_stack(self) -> tuple[Any, nn.ModuleList, nn.Module]:
        for module in self.network.get_decoder().modules():
            children = dict(module.named_children())
            blocks = next((children[name] for name in _BLOCKS if name in children), None)
            norm = next((children[name] for name in _FINAL_NORMS if name in children), None)
            if isinstance(blocks, nn.ModuleList) and norm is not None:
                return module, blocks, norm
        raise self.refusal("it has no stack of blocks followed by one final norm")


def _routes_for(config: Any) -> Routes:
    routes = ROUTES.get(config.model_type, Routes())
    rotation = str(getattr(config, "rope_parameters", ""))
    # These turn a position by an angle that depends on the longest row of its batch.
    if any(kind in rotation for kind in ("dynamic", "longrope")):
        # Dynamic scaling starts only beyond the context, which no text is let pass.
        limits = re.findall(r"'original_max_position_embeddings': (\d+)", rotation)
        limits += filter(None, [getattr(config, "original_max_position_embeddings", None)])
        longest = min(map(int, limits), default=0) if "longrope" in rotation else math.inf
        return replace(routes, paged_cache=False, cuda_graphs=False, longest_batched=longest)
    return routes


def _lacks_flash_attention(network: Any) -> bool:
    on_gpu = network.device.type == "cuda"
    return on_gpu and (network.dtype == torch.float32 or not has_bfloat16(network.device))


def _ungrouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any
) -> Any:
    """SDPA with a key head for each query head.

    Only the flash kernel takes grouped heads. Without it, they go to one of quadratic memory.
    """
    key, value = (
        part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value)
    )
    ungrouped = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return AttentionInterface()["sdpa"](ungrouped, query, key, value, *arguments, **options)


AttentionInterface.register(UNGROUPED_ATTENTION, _ungrouped_attention)
AttentionMaskInterface.register(UNGROUPED_ATTENTION, AttentionMaskInterface()["sdpa"])


def _is_offloaded(weight: Tensor) -> bool:
    return weight.is_meta


def _copy_sharing_weights(network: Any) -> Any:
    shared: dict[int, Any] = {id(buffer): buffer for buffer in network.buffers()}
    for name, weight in network.named_parameters():
        if _is_offloaded(weight):
            raise ModelError(
                f"The model does not fit on its devices: {name} is offloaded. Use more GPUs, "
                "a half-precision --dtype or a smaller model."
            )
        plain = type(weight) is nn.Parameter
        shared[id(weight)] = nn.Parameter(weight.detach(), requires_grad=False) if plain else weight
    return copy.deepcopy(network, shared)
