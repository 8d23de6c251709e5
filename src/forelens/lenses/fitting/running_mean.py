"""The mean of the prompts' Jacobians so far, and its checkpoint in the released format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

CONVERGENCE_WINDOW = 10


@dataclass
class RunningMean:
    totals: dict[int, Tensor] = field(default_factory=dict)
    changes: list[float] = field(default_factory=list)
    """For each prompt, δ: the mean over layers of ‖J_n − J_(n−1)‖ / ‖J_n‖."""

    @property
    def count(self) -> int:
        return len(self.changes)

    @property
    def convergence(self) -> float:
        """The mean of the last ten δ. The released fits stop when it falls below 0.002."""
        recent = self.changes[-CONVERGENCE_WINDOW:]
        return sum(recent) / len(recent)

    def add(self, layers: Sequence[int], jacobians: Tensor) -> None:
        changes = []
        for layer, jacobian in zip(layers, jacobians, strict=True):
            total = self.totals[layer] if self.count else torch.zeros_like(jacobian)
            # J_n − J_(n−1) = (jacobian − J_(n−1)) / n, and J_n = total / n.
            step = jacobian.sub(total, alpha=1 / max(self.count, 1)).norm()
            self.totals[layer] = total.add_(jacobian)
            changes.append(float(step / total.norm().clamp(min=1e-30)))
        self.changes.append(sum(changes) / len(changes))

    def means(self) -> dict[int, Tensor]:
        return {layer: total / self.count for layer, total in self.totals.items()}

    def to_checkpoint(self) -> dict[str, Any]:
        return {
            "jacobian_sum": self.totals,
            "n_done": self.count,
            "next_idx": self.count,
            "source_layers": sorted(self.totals),
            "changes": self.changes,
        }

    @classmethod
    def from_checkpoint(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["jacobian_sum"], stored["changes"]) if stored else cls()
