"""Runs in TransformerLens's own environment: `python transformer_lens_peer.py TASK FOLDER`."""

import resource
import sys
import time
from pathlib import Path

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import JacobianLens


def read(model, inputs, folder):
    lens = JacobianLens.load(str(folder / "lens.pt"))

    def tops(use_jacobian):
        found = [
            lens.readout(
                model,
                torch.tensor([ids], device=inputs["device"]),
                layers=lens.source_layers,
                positions=positions,
                use_jacobian=use_jacobian,
            ).lens_topk_indices
            for ids, positions in zip(inputs["ids"], inputs["positions"], strict=True)
        ]
        return [trace[layer].cpu() for layer in lens.source_layers for trace in found]

    return lambda: torch.cat(tops(False) + tops(True))


def fit(model, inputs, folder):
    # Whether text gets a BOS is the tokenizer's habit; both sides must fit on the same ids.
    model.to_tokens = lambda *_, **__: torch.tensor([inputs["ids"]], device=inputs["device"])
    rows = 32 if inputs["device"] == "cuda" else 8

    def jacobians():
        lens = JacobianLens.fit(model, [inputs["text"]], corpus="benchmark", dim_batch=rows)
        return torch.stack([lens.jacobians[layer].cpu() for layer in lens.source_layers])

    return jacobians


def main(task, folder):
    inputs = torch.load(folder / "inputs.pt")
    model = TransformerBridge.boot_transformers(
        inputs["model"], device=inputs["device"], dtype=inputs["dtype"]
    )
    work = {"read": read, "fit": fit}[task](model, inputs, folder)
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if inputs["device"] == "cuda" else resident
    torch.save({"seconds": seconds, "peak_bytes": peak, "result": result}, folder / "outputs.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
