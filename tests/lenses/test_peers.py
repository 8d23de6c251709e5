"""Lenses pass between forelens and TransformerLens, which needs an environment of its own."""

import json
import os
import subprocess

import pytest
import torch
from torch.testing import assert_close

import forelens as fl
from forelens.lenses.catalog import describe_lens
from forelens.lenses.reading import all_states

PEER_PYTHON = os.environ.get("FORELENS_PEER_PYTHON")
pytestmark = pytest.mark.skipif(
    not PEER_PYTHON, reason="set FORELENS_PEER_PYTHON to a Python that has transformer-lens"
)

PROMPTS = [question.text * 2 for question in fl.load_questions().questions[::70]]
IDS = list(range(100, 130))
PEER = """
import json, sys, torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import JacobianLens

folder, prompts, ids = json.loads(sys.argv[1])
model = TransformerBridge.boot_transformers(folder, device="cpu", dtype=torch.float32)
JacobianLens.fit(model, prompts, corpus="questions", dim_batch=32).save("theirs.pt")
logits = {}
for name in ("ours", "theirs"):
    lens = JacobianLens.load(f"{name}.pt")
    read = lens.readout(model, torch.tensor([ids]), layers=[0, 1, 2], return_full_logits=True)
    logits[name] = read.lens_logits
torch.save(logits, "logits.pt")
"""


@pytest.fixture(scope="module")
def exchanged(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    fl.fit_jacobian(model_folder, PROMPTS, out=folder / "ours.pt", device="cpu")
    arguments = json.dumps([str(model_folder), PROMPTS, IDS])
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    subprocess.run([PEER_PYTHON, "-c", PEER, arguments], cwd=folder, env=environment, check=True)
    return folder


@pytest.mark.parametrize("name", ["ours", "theirs"])
def test_both_tools_read_the_same_logits_through_either_lens(exchanged, model_folder, name):
    model, lens = fl.load_model(model_folder, device="cpu"), fl.load_lens(exchanged / f"{name}.pt")
    assert describe_lens(lens, model).layers == [0, 1, 2]
    there = torch.load(exchanged / "logits.pt")[name]
    for layer, states in all_states(model, [IDS], [range(len(IDS))], lens.layers).items():
        here = model.head.logits(lens.transport(states, layer))
        assert_close(here, there[layer], atol=1e-4, rtol=1e-4)


def test_both_tools_fit_the_same_lens(exchanged):
    ours, theirs = (fl.load_lens(exchanged / f"{name}.pt") for name in ("ours", "theirs"))
    assert_close(ours.matrices, theirs.matrices)
