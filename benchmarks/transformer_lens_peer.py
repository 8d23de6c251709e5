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


def track(model, inputs, folder):
    """Texts of one length go through together, as a careful user would batch them."""
    lens, texts = JacobianLens.load(str(folder / "lens.pt")), inputs["ids"]
    layers, last = inputs["layers"], inputs["last_only"]
    names = [f"blocks.{layer}.hook_resid_post" for layer in layers]

    @torch.no_grad()
    def ranks():
        found = [None] * len(texts)
        for length in sorted(set(map(len, texts))):
            alike = [number for number, ids in enumerate(texts) if len(ids) == length]
            for start in range(0, len(alike), 64):
                batch = alike[start : start + 64]
                tokens = torch.tensor([texts[n] for n in batch], device=inputs["device"])
                cache = model.run_with_cache(tokens, names_filter=names, return_type=None)[1]
                spellings = torch.tensor([inputs["words"][n] for n in batch], device=tokens.device)
                rows = []
                for use_jacobian in (False, True):
                    for layer, name in zip(layers, names, strict=True):
                        states = cache[name][:, -1:] if last else cache[name]
                        states = lens.transport(states, layer) if use_jacobian else states
                        log_probs = model.unembed(
                            model.ln_final(states.to(inputs["dtype"]))
                        ).log_softmax(-1)
                        own = log_probs.gather(
                            2, spellings[:, None].expand(-1, states.shape[1], -1)
                        )
                        rows.append((log_probs > own.amax(-1, keepdim=True)).sum(-1) + 1)
                for number, own in zip(batch, torch.stack(rows, -1), strict=True):
                    found[number] = own.flatten().cpu()
        return torch.cat(found)

    if len(texts) == 1:  # So short a call is timed warm, on both sides.
        ranks()
    return ranks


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
    work = {"read": read, "track": track, "fit": fit}[task](model, inputs, folder)
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if inputs["device"] == "cuda" else resident
    torch.save({"seconds": seconds, "peak_bytes": peak, "result": result}, folder / "outputs.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
