"""Each Triton kernel against its formula. Without a GPU, it is interpreted."""

import os
import subprocess
import sys

import pytest
import torch

from forelens.model import kernels

pytest.importorskip("triton", reason="needs Triton, which is built for Linux only")


def cases(device, dtype):
    """No size is a power of two, so every mask matters."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    angles = normal(5, 1, 12).repeat(1, 1, 2)
    rotation = kernels.signed((angles.cos(), angles.sin()), dtype)
    for gains in ([], [normal(24), normal(24)]):
        yield "rotate_heads", (normal(5, 12, 24)[:, :9], *rotation, gains, 6, 1e-6)
    yield "gated", (normal(3, 1, 2 * 2100),)
    ids = torch.randint(40, (3, 11), generator=generator).to(device)
    yield "chosen_products", (normal(3, 1100).float() / 32, normal(40, 1100), ids)
    yield "mixtures", (normal(11, 600), normal(11, 600), normal(3, 600), normal(3, 600))


def assert_kernels_equal_formulas(device, dtype):
    from forelens.model import triton_kernels

    for name, arguments in cases(device, dtype):
        expected = getattr(kernels, name).__wrapped__(*arguments)
        error = 32 * torch.finfo(expected.dtype).eps if expected.dtype.itemsize == 4 else 0.03
        found = getattr(triton_kernels, name)(*arguments)
        torch.testing.assert_close(found, expected, atol=error, rtol=error)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_on_a_gpu(dtype):
    assert kernels.has_triton(torch.device("cuda:0"))
    assert_kernels_equal_formulas("cuda", dtype)


def test_when_interpreted():
    # Triton chooses its interpreter when it is imported.
    script = (
        "from tests.model.test_kernels import *\n"
        "assert_kernels_equal_formulas('cpu', torch.float32)\n"
        "assert_kernels_equal_formulas('cpu', torch.float16)\n"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
