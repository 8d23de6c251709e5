"""Fitting one 128-token prompt, beside TransformerLens or plain autograd."""

import copy

import torch
import torch._functorch.config

import forelens as fl
from benchmarks.measuring import Row, operations_per_second, relative_error, require, timed
from forelens.lenses.jacobian import JacobianEstimator
from forelens.model.anatomy import Anatomy
from forelens.model.device import retry_smaller

TOKENS, SKIPPED = 128, 16


def one_prompt(subject):
    model, (text, ids) = subject.model, _prompt(subject.model)
    estimator = JacobianEstimator(model)
    estimator(ids[:20])
    ours = timed(lambda: estimator(ids))
    if subject.peer_python:
        name, peer = "TransformerLens", subject.transformer_lens("fit", text=text, ids=ids)
    else:
        name, peer = "autograd", _autograd(model, ids, compiled=subject.on_gpu)
    error = relative_error(ours.result, peer.result)
    check = require(error < (1e-4 if model.dtype == torch.float32 else 0.1), f"within {error:.0e}")
    yield Row("Fit one prompt", ours, name, peer, _limit(model), check)


def half_precision(subject):
    """Each route's error in bfloat16, against fp32 on the same weights."""
    model, (_, ids) = subject.model, _prompt(subject.model)

    def in_dtype(dtype):
        network = copy.deepcopy(model.network)
        for weight in network.parameters():  # The rotation's frequencies stay in fp32.
            weight.data = weight.data.to(dtype)
        return fl.load_model(network, model.chat)

    exact = JacobianEstimator(in_dtype(torch.float32))(ids)
    half = in_dtype(torch.bfloat16)
    ours, plain = timed(lambda: JacobianEstimator(half)(ids)), _autograd(half, ids, compiled=False)
    errors = [
        " and ".join(f"{relative_error(side.result[at], exact[at]):.2%}" for at in (0, -1))
        for side in (ours, plain)
    ]
    check = f"first and last layer off fp32 by {errors[0]}; autograd's by {errors[1]}"
    yield Row("Fit one prompt in bf16", ours, "autograd", plain, check=check)


def _prompt(model):
    text = " ".join(question.text for question in fl.load_questions().questions[:40])
    return text, model.chat.encode_document(text)[:TOKENS]


def _autograd(model, ids, compiled):
    """The prompt is repeated in a batch, and each copy takes one row of J."""
    anatomy = Anatomy(model.network)
    if compiled:
        # A backward pass that is run many times must not overwrite what the forward pass saved.
        torch._functorch.config.donated_buffer = False
        for block in anatomy.blocks:
            block.forward = torch.compile(block.forward, dynamic=False)

    def with_copies(copies):
        outputs = []

        def keep(layer, states):
            outputs.append(states if layer else states.requires_grad_())

        with anatomy.hooked(range(model.blocks), keep):
            anatomy.decoder(input_ids=model.padded([ids] * copies), use_cache=False)
        target, rows = outputs[-1][:, SKIPPED:-1].sum(1), []
        for units in torch.eye(model.width).to(target).split(copies):
            gradients = torch.autograd.grad(target, outputs[:-1], units, retain_graph=True)
            rows.append(torch.stack([g[:, SKIPPED:-1].float().mean(1) for g in gradients]).cpu())
        return copies, torch.cat(rows, 1)

    copies = retry_smaller(with_copies, 64)[0] if model.device.type == "cuda" else 8
    return timed(lambda: with_copies(copies)[1])


def _limit(model):
    """The time for the local route's matrix products alone."""
    config, width, kept = model.anatomy.config, model.width, TOKENS - SKIPPED - 1
    inner, outer = (
        n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    each = width * (config.intermediate_size + width + 2 * inner + 2 * outer) + 3 * kept * inner
    operations = 2 * each * width * kept * (model.blocks - 1)
    return operations / operations_per_second(model.device, model.dtype)
