"""A loaded model, checked to be readable, with a fingerprint of its weights."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from forelens.model.anatomy import Anatomy
from forelens.model.chat import Chat
from forelens.model.device import rows_that_fit
from forelens.model.head import Head, require_finite
from forelens.model.identity import behaviour, weight_fingerprint
from forelens.model.rewiring import Rewiring
from forelens.seeds import stream
from forelens.store.manifest import ModelRecord

# cuDNN's kernel is left out, as it plans again for every new length.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Model:
    """A language model with its tokenizer, made by `load_model`."""

    def __init__(
        self, network: Any, chat: Chat, name: str, revision: str | None, *, owned: bool = False
    ) -> None:
        """An `owned` network is nobody else's, so its weights needn't be kept once packed."""
        self.chat, self.name, self.revision = chat, name, revision
        self._network, self._owned = network, owned
        self._rewiring: Rewiring | None = None
        self.anatomy = Anatomy(network)
        if not isinstance(self.anatomy.head, torch.nn.Linear):
            raise self.anatomy.refusal("it has no linear head over the vocabulary")
        self.head = Head(self.anatomy, len(chat.tokenizer))
        self.blocks, self.width = len(self.anatomy.blocks), self.head.width
        self.device, self.dtype = self.anatomy.device, self.head.weight.dtype
        self.fingerprint = weight_fingerprint(self.anatomy)
        self._check_readable()
        self.behaviour = behaviour(self)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.blocks} blocks, {self.dtype}, {self.device})"

    @property
    def network(self) -> Any:
        """The transformers model, with its plain weights."""
        if self._rewiring is not None:
            self._rewiring.restore_weights()
        self._owned = False
        return self._network

    def rewire(self, *, fuse_blocks: bool) -> None:
        """Make `anatomy` quicker for inference, in place of any earlier rewiring."""
        self.unwire()
        self._rewiring = Rewiring(self.anatomy, self._network if self._owned else None)
        self._rewiring.apply(fuse_blocks=fuse_blocks)

    def unwire(self) -> None:
        """Put `anatomy` back as transformers made it."""
        if self._rewiring is not None:
            self._rewiring.restore_weights()
            self.anatomy, self._rewiring = Anatomy(self._network), None

    @property
    def record(self) -> ModelRecord:
        """What a run or a lens keeps, to know this model again."""
        return ModelRecord(
            name=self.name,
            revision=self.revision,
            fingerprint=self.fingerprint,
            prompt_fingerprint=self.chat.fingerprint,
            blocks=self.blocks,
            dtype=str(self.dtype).removeprefix("torch."),
            device=str(self.device),
            reasoning=self.chat.reasoning,
            behaviour=self.behaviour,
        )

    def probe_ids(self, length: int) -> list[int]:
        """Fixed tokens on which a fast path is compared with the plain one."""
        return stream("probe").integers(self.head.tokens, size=length).tolist()

    def agree(self, fast: Tensor, plain: Tensor, half_precision_error: float = 0.08) -> bool:
        """Whether two routes to one result differ by no more than rounding explains."""
        error = 1e-3 if self.dtype == torch.float32 else half_precision_error
        plain = plain.float()
        return bool((fast.to(plain) - plain).norm() <= error * plain.norm())

    def forward(self, ids: Tensor, cache: object = None, **inputs: object) -> Tensor:
        """The final norm's output [row, position, width]. A `cache` is extended."""
        if cache is not None:
            inputs[self._cache_argument] = cache
        with sdpa_kernel(_ATTENTION_KERNELS):
            return self.anatomy.decoder(input_ids=ids, use_cache=cache is not None, **inputs)[0]

    def padded(self, sequences: Sequence[Sequence[int]], side: str = "right") -> Tensor:
        """Sequences as one tensor of ids. Padding on the right needs no mask."""
        rows = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
        return pad_sequence(rows, batch_first=True, padding_side=side).to(self.device)

    def batch_tokens(self) -> int:
        """How many tokens one teacher-forced pass should take."""
        # On a CPU, temporaries that outgrow the cache cost more than longer products save.
        most = 512 if self.device.type == "cpu" else 16384
        return rows_that_fit(self.device, (2 * self.blocks + 32) * self.width * 4, most)

    @cached_property
    def _cache_argument(self) -> str:
        accepted = inspect.signature(self.anatomy.decoder.forward).parameters
        return next((n for n in ("cache", "cache_params") if n in accepted), "past_key_values")

    @torch.no_grad()
    def _check_readable(self) -> None:
        ids = self.probe_ids(8)
        outputs: dict[int, Tensor] = {}
        with self.anatomy.hooked(range(self.blocks), outputs.__setitem__):
            own = self.anatomy.network(input_ids=self.padded([ids]), use_cache=False).logits[0]
        shapes = [states.shape for states in outputs.values()]
        if shapes != [(1, len(ids), self.width)] * self.blocks:
            raise self.anatomy.refusal("its blocks don't pass on a single residual stream")
        own = own[:, : self.head.tokens]
        require_finite(own)
        if not self.agree(self.head.logits(outputs[self.blocks - 1][0]), own):
            raise self.anatomy.refusal("its last block, norm and head don't give its own logits")
