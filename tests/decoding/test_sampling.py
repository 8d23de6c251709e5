import pytest
import torch
import transformers

import forelens as fl
from forelens.decoding.sampling import sample
from forelens.errors import ModelError
from forelens.settings import Sampling
from tests.support.tiny_models import tiny_model

DRAWS = 2000


@pytest.mark.parametrize("spread", [0.2, 4.0])
@pytest.mark.parametrize(
    "sampling",
    [Sampling(0.6, 0.95, 20), Sampling(1.0), Sampling(0.7, 0.9), Sampling(1.3, 1.0, 5000)],
    ids=str,
)
def test_the_distribution_is_that_of_transformers_warpers(sampling, spread, device):
    logits = spread * torch.randn(1, 900, generator=torch.Generator().manual_seed(0))
    warped = transformers.TopKLogitsWarper(sampling.top_k or 900)(
        None, logits / sampling.temperature
    )
    expected = transformers.TopPLogitsWarper(sampling.top_p)(None, warped).softmax(-1)[0]
    evenly = (torch.arange(DRAWS, device=device) + 0.5) / DRAWS
    drawn = sample(logits.to(device).expand(DRAWS, -1), evenly, sampling).cpu()
    torch.testing.assert_close(
        drawn.bincount(minlength=900) / DRAWS, expected, atol=1.1 / DRAWS, rtol=0
    )
    assert expected[drawn].min() > 0


def test_sampling_is_not_inherited_from_the_model():
    model = tiny_model()
    model.network.generation_config.update(do_sample=True, top_k=20, repetition_penalty=5.0)
    plain = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
    traces = fl.generate(model, ["Why?"], samples=200, max_new_tokens=1, **plain)
    assert len({trace.output_ids for trace in traces}) > 60


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(0.6, 0.95, 20), Sampling(1.0)], ids=str)
def test_logits_that_are_not_finite_are_an_error_and_not_token_zero(sampling):
    with pytest.raises(ModelError, match="not finite"):
        sample(torch.full((1, 50), torch.nan), torch.tensor([0.5]), sampling)
