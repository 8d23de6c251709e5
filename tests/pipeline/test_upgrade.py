"""A run from before word lists were stored goes on, and keeps all that it had."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest

import forelens as fl
from forelens.store.folder import RunFolder
from forelens.store.tables import READING_KEY, read_parquet, write_parquet
from tests.support.faults import in_small_steps, succeed, tiny_study


def as_version_1(path):
    for file in RunFolder(path).readings.files():
        write_parquet(file, read_parquet(file).drop_columns("top_words"))
    manifest = json.loads((path / "run.json").read_text()) | {"format_version": 1}
    del manifest["study"]["top_words"]
    for lens in manifest["lenses"]:
        del lens["records_training"], lens["held_out_layer"]
    (path / "run.json").write_text(json.dumps(manifest))
    return fl.rescore(path)


def readings(results):
    return results.readings.set_index(READING_KEY).sort_index().map(list)


@pytest.mark.parametrize("limit", [8, 12], ids=["repeated", "grown"])
def test_it_gains_its_lists(model_folder, tmp_path, limit):
    with in_small_steps():
        succeed(*tiny_study(model_folder, tmp_path / "new", "--limit", limit))
        succeed(*tiny_study(model_folder, tmp_path / "old"))
        before = readings(as_version_1(tmp_path / "old"))
        succeed(*tiny_study(model_folder, tmp_path / "old", "--limit", limit))
    old, new = (fl.Results.load(tmp_path / name) for name in ("old", "new"))
    assert readings(old).loc[before.index, before.columns].equals(before)
    assert readings(old)["top_words"].equals(readings(new)["top_words"])
    pd.testing.assert_frame_equal(old.scores, new.scores)


def test_without_one_of_its_lenses_it_stays_at_its_old_depth(model_folder, tmp_path, capsys):
    def lens(name):
        return SimpleNamespace(name=name, layers=[1], transport=lambda states, _: -states)

    study = fl.Study(model=model_folder, limit=4, max_new_tokens=60, lenses=["logit"])
    fl.run(study, tmp_path, lenses=[lens("lost")])
    before = as_version_1(tmp_path).scores.query("lens == 'lost'")["value"].tolist()
    results = fl.run(study, tmp_path, lenses=[lens("added")])
    assert "Word lists can't be added" in capsys.readouterr().err
    assert results.readings["top_words"].isna().any()
    for name in ("lost", "added"):
        found = results.scores[results.scores["lens"] == name]["value"].tolist()
        assert found == pytest.approx(before, nan_ok=True)
