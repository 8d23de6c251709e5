"""Each attention kernel against the formula. Without a GPU, Triton's is interpreted."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from forelens.decoding import paged_attention
from forelens.decoding.paged_attention import PAGE, BagStep, Pool, RunStep, Variant
from tests.support.plain_attention import TritonStep, plain_attention

# They begin and end on either side of a page's edge, and the first two share a page.
RUNS = [range(PAGE - 2, PAGE + 2), range(2 * PAGE + 5, 2 * PAGE + 6), range(3)]
PAGES = [[3, 1, 0], [3, 4, 2], [5, 0, 0]]
VARIANTS = {
    "plain": Variant(),
    "window": Variant(window=7),
    "softcap": Variant(softcap=2.0),
    "sinks": Variant(PAGE + 3, sinks=torch.linspace(-1, 4, 6)),
}


def assert_attends(kernel, variant, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = (6, 2, 24, PAGE), (6, 2, PAGE, 24), (8, 6, 24)
    *pool, queries = (torch.randn(s, generator=generator).to(device, dtype) for s in shapes)
    positions = torch.tensor([position for run in RUNS for position in run], device=device)
    table = torch.tensor([row for row, run in zip(PAGES, RUNS, strict=True) for _ in run])
    table, sinks = table.to(device), None if variant.sinks is None else variant.sinks.to(device)
    variant = variant._replace(sinks=sinks)
    found = kernel([Pool(*pool)], positions, table).read(Pool(*pool), queries, 0.25, variant)
    expected = plain_attention(queries, *pool, positions, table, 0.25, *variant)
    error = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}[dtype]
    torch.testing.assert_close(found.to(dtype), expected, atol=error, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kernel", [BagStep, partial(RunStep, runs=RUNS)], ids=["bags", "runs"])
def test_a_kernel_equals_the_formula(kernel, dtype, variant, device, monkeypatch):
    monkeypatch.setattr(paged_attention, "SCORES_AT_ONCE", 3 * 6 * 3 * PAGE)
    assert_attends(kernel, VARIANTS[variant], dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("few_tokens", [0, 64], ids=["whole", "in parts"])
def test_the_triton_kernel_equals_the_formula_on_a_gpu(few_tokens, dtype, variant, monkeypatch):
    monkeypatch.setattr("forelens.decoding.triton_attention.FEW_TOKENS", few_tokens)
    assert_attends(TritonStep, VARIANTS[variant], dtype, "cuda")


def test_the_triton_kernel_equals_the_formula_when_interpreted():
    # Triton chooses its interpreter when it is imported.
    script = (
        "from tests.decoding.test_paged_attention import *\n"
        "from forelens.decoding import triton_attention as module\n"
        "module.paged_attention = module.paged_attention._init_fn\n"
        "for variant in VARIANTS.values():\n"
        "    for module.FEW_TOKENS in (0, 64):\n"
        "        assert_attends(TritonStep, variant, torch.float32)\n"
        "        assert_attends(TritonStep, variant, torch.float16)\n"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize(
    ("capability", "dtype", "shared_kib"), [(90, "bf16", 227), (86, "bf16", 99), (75, "fp16", 64)]
)
def test_the_triton_kernel_compiles_for_qwen3_8b(
    capability, dtype, shared_kib, tmp_path, monkeypatch
):
    import triton
    from triton.backends.compiler import GPUTarget

    from forelens.decoding.triton_attention import attention_kernel, kernel_constants

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    constants = kernel_constants(32, 8, 128, 0, 0.0, 1) | {"sinks": None, "log_totals": None}
    kinds = dict.fromkeys(("output", "queries", "keys", "values"), f"*{dtype}")
    kinds |= {"positions": "*i64", "table": "*i64", "scaling": "fp32"}
    kinds |= {"columns": "i32", "query_stride": "i32"}
    signature = {name: kinds.get(name, "constexpr") for name in attention_kernel.arg_names}
    source = triton.compiler.ASTSource(attention_kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= shared_kib * 1024
