"""Any object with a name, layers and a transport is a lens."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import forelens as fl
from forelens.errors import LensError


class Centred:
    name = "centred"
    layers = range(3)

    def transport(self, states, layer):
        return states - states.mean(-1, keepdim=True)


def overwriting(states, layer):
    before = states.clone()
    states.zero_()
    return before


def lens(**members):
    return SimpleNamespace(**{"name": "mine", "layers": [1], "transport": overwriting} | members)


def test_it_gets_the_whole_scorecard(model_folder, tmp_path):
    study = fl.Study(model=model_folder, lenses=["logit"], limit=16, max_new_tokens=64)
    same = lens(name="same", layers=np.arange(3))
    results = fl.run(study, tmp_path / "run", lenses=[same, Centred()])

    logit, same, centred = (
        results.scores[results.scores["lens"] == name].drop(columns="lens").reset_index(drop=True)
        for name in ("logit", "same", "centred")
    )
    keys = ["layer", "split", "kind", "metric", "horizon"]
    assert len(logit)
    pd.testing.assert_frame_equal(same, logit)
    pd.testing.assert_frame_equal(centred[keys], logit[keys])
    assert not centred.equals(logit)
    topics = {verdict.topic for verdict in results.verdicts if verdict.lens == "centred"}
    assert {"foresight", "timing", "special lens"} <= topics
    assert "centred" in results.report_path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (SimpleNamespace(name="mine", layers=[1]), "has no transport"),
        (lens(name=None), "name must be text"),
        (lens(name="output"), "'output' is taken"),
        (lens(layers=2), "must be a list or range"),
        (lens(layers=iter([1])), "must be a list or range"),
        (lens(layers=[]), "from 0 to 2"),
        (lens(layers=[-1]), "from 0 to 2"),
        (lens(layers=[1, 1]), "distinct"),
        (lens(layers=[1, 4]), "from 0 to 2"),
        (lens(transport=lambda states, layer: states[:, :3]), r"gave \(4, 3\) at layer 1"),
        (lens(transport=lambda states, layer: states.numpy()), "gave ndarray"),
        (lens(transport=lambda states, layer: states / 0), "not finite"),
    ],
)
def test_a_faulty_one_is_refused_before_any_thinking(model_folder, tmp_path, wrong, message):
    study = fl.Study(model=model_folder, lenses=["logit"], device="cpu")
    with pytest.raises(LensError, match=message):
        fl.run(study, tmp_path / "run", lenses=[wrong])
    assert not (tmp_path / "run").exists()
