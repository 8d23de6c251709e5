"""Slow, obvious twins of the fast paths, written on transformers' own forward pass."""

import copy

import torch


def block_outputs(network, ids):
    """Each block's output [position, width], before the final norm."""
    stack = network.base_model
    outputs = []
    handles = [
        block.register_forward_hook(
            lambda _, __, out: outputs.append(out if torch.is_tensor(out) else out[0])
        )
        for block in (stack.h if hasattr(stack, "h") else stack.layers)
    ]
    network(torch.tensor([ids], device=network.device), use_cache=False)
    for handle in handles:
        handle.remove()
    return outputs


def unembed(network, states):
    stack = network.base_model
    norm = copy.deepcopy(stack.ln_f if hasattr(stack, "ln_f") else stack.norm).float()
    logits = norm(states.float()) @ network.lm_head.weight.float().T
    cap = getattr(network.config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


def brute_force_jacobians(network, ids):
    """One backward pass for each target position and dimension."""
    *sources, last = block_outputs(network, ids)
    valid, width = range(16, len(ids) - 1), last.shape[-1]
    jacobians = torch.zeros(len(sources), width, width, device=last.device)
    for target in valid:
        for row in range(width):
            gradients = torch.autograd.grad(last[0, target, row], sources, retain_graph=True)
            for layer, gradient in enumerate(gradients):
                jacobians[layer, row] += gradient[0, 16 : target + 1].sum(0) / len(valid)
    return jacobians.cpu()


def greedy(network, prompt, tokens):
    ids = torch.tensor([prompt], device=network.device)
    written = network.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
    )
    return written[0, len(prompt) :].tolist()


@torch.no_grad()
def log_probs(network, ids):
    """Of each token after the first."""
    logits = network(torch.tensor([ids], device=network.device)).logits[0].float()
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].cpu()
