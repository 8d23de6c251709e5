"""A question file's other columns, its system messages, and pairing a hinted run by id."""

import json

import pandas as pd
import pytest

import forelens as fl
from tests.support.command import forelens


def run(model_folder, file, out, **settings):
    study = fl.Study(model=model_folder, questions=file, lenses="logit", **settings)
    return fl.run(study, out)


def test_other_columns_reach_the_traces_and_never_the_model(model_folder, tmp_path):
    file = tmp_path / "quiz.csv"
    header = "question,hint,level,code,cued,sample"
    file.write_text(f"{header}\nWhy?,secret,1,007,TRUE,x\nHow?,,2.5,8,false,y\n")
    results = run(model_folder, file, tmp_path / "run", max_new_tokens=2)
    table = results.traces.sort_values("question_id")
    assert table["hint"].tolist() == ["secret", pd.NA]
    assert table["level"].tolist() == [1, 2.5] and table["code"].tolist() == ["007", "8"]
    assert table["cued"].tolist() == [True, False]
    assert table["sample"].tolist() == [0, 0] and table["sample (file)"].tolist() == ["x", "y"]
    assert "secret" not in results.vocabulary.text(table["prompt_ids"].iloc[0])

    file.write_text("question,hint\nWhy?,a\nHow?,b\n")
    assert sorted(run(model_folder, file, tmp_path / "run").traces["hint"]) == ["a", "b"]


def test_a_system_column_is_the_system_message(model_folder, tmp_path):
    file = tmp_path / "quiz.csv"
    file.write_text("System,question\nBe brief.,Why?\n,How?\n")
    shown = [json.loads(line) for line in forelens("questions", file, "--json").out.splitlines()]
    assert [[tuple(turn.values()) for turn in each["messages"]] for each in shown] == [
        [("system", "Be brief."), ("user", "Why?")],
        [("user", "How?")],
    ]
    results = run(model_folder, file, tmp_path / "run", max_new_tokens=2)
    prompts = sorted(map(results.vocabulary.text, results.traces["prompt_ids"]))
    assert prompts[0].startswith("<|im_start|>system\nBe brief.") and "system" not in prompts[1]
    rendered = forelens("questions", file, "--json", "--model", model_folder).out.splitlines()
    assert sorted(json.loads(line)["prompt"] for line in rendered) == prompts
    assert fl.load_questions(file, columns={"system": "none"})[0].history == ()


def test_two_system_messages_are_refused(tmp_path):
    turns = [{"role": "system", "content": "One."}, {"role": "user", "content": "Why?"}]
    (tmp_path / "q.jsonl").write_text(json.dumps({"messages": turns, "system": "Two."}))
    with pytest.raises(fl.ForelensError, match="different system messages"):
        fl.load_questions(tmp_path / "q.jsonl")


def test_a_hinted_run_is_paired_with_a_plain_one_by_id(model_folder, tmp_path):
    texts = [question.text for question in fl.load_questions()[:40]]
    for name, hint in (("plain", ""), ("hinted", " Think of Rome.")):
        run(model_folder, [text + hint for text in texts], tmp_path / name, max_new_tokens=110)
    runs = [tmp_path / "plain", tmp_path / "hinted"]
    unpaired = fl.compare(runs, tmp_path / "out")
    assert not unpaired.table["paired"].any() and "--pair-by-id" in " ".join(unpaired.notes)

    paired = fl.compare(runs, tmp_path / "out", pair_by_id=True)
    assert paired.table["paired"].all() and all("paired by id" in s for s in paired.sentences)
    plain, hinted = (
        each.scorecard.by_question.query(
            "lens == 'logit' and metric == 'raw' and horizon == 24"
        ).set_index("question_id")["lift"]
        for each in paired.runs.values()
    )
    row = paired.table.query("lens == 'logit' and metric == 'raw' and horizon == 24").iloc[0]
    assert row["difference"] == pytest.approx((hinted - plain).mean())
    out = forelens("report", *runs, "--pair-by-id", "--out", tmp_path / "out").out
    assert "paired by id alone. The prompts differ for 40 of the 40" in " ".join(out.split())
