"""Every command and Python block in the manual runs, with tiny models for the real ones."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import forelens as fl
from forelens.lenses import catalog
from forelens.lenses.corpus import WIKITEXT
from forelens.model import chat
from forelens.questions import question_set
from forelens.settings import DEFAULT_MODEL
from tests.support.command import forelens
from tests.support.hub import serving
from tests.support.tiny_models import save_tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = (DEFAULT_MODEL, "HuggingFaceTB/SmolLM3-3B", "Qwen/Qwen3-8B", "Qwen/Qwen3-0.6B")
WORDS = ("Japan", "France", "Italy", "Rome")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
QUESTIONS = fl.load_questions().questions
TEXTS = [question.text for question in QUESTIONS]


@pytest.fixture(scope="module", autouse=True)
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    tokenizer = tiny_tokenizer(added=[f" {word}" for word in WORDS])
    with serving(folder) as hub, pytest.MonkeyPatch.context() as patch:
        for name in MODELS:
            save_tiny_model(hub.path(name), "llama", tokenizer)
        pq.write_table(pa.table({"text": TEXTS}), hub.path(WIKITEXT.removeprefix("hf://")))
        lens = fl.fit_jacobian(prompts=2, out=folder / "shipped.safetensors")
        patch.setattr("forelens.lenses.foresight_map.LEAST_STEPS", 5)
        fl.fit_future(tokens=2048, out=folder / "future.safetensors")
        files = {
            "jacobian": folder / "shipped.safetensors",
            "future": folder / "future.safetensors",
        }
        patch.setitem(catalog.SHIPPED, DEFAULT_MODEL, files)
        repository = catalog.REPOSITORY.removeprefix("hf://")
        fl.save_lens(lens, hub.path(f"{repository}/{catalog.RELEASED['Qwen/Qwen3-8B']}"))
        patch.setitem(chat.TOKEN_BUDGETS, "prompted", 56)
        bank = question_set.BANK.read_text(encoding="utf-8").splitlines()
        (folder / "bank.jsonl").write_text("\n".join(bank[::19]), encoding="utf-8")
        patch.setattr(question_set, "BANK", folder / "bank.jsonl")
        yield


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    """The files and runs that the pages take a reader to have."""
    folder = tmp_path_factory.mktemp("material")
    for name in ("quiz.csv", "questions.csv"):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            rows = [(question.text, question.answer) for question in QUESTIONS[:10]]
            csv.writer(file).writerows([("question", "answer"), *rows])
    problems = [{"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"} for n in range(4)]
    (folder / "gsm8k.jsonl").write_text("\n".join(map(json.dumps, problems)))
    (folder / "wikitext-2-test.txt").write_text("\n".join(TEXTS), encoding="utf-8")

    items = [{"prompt": f"{text} ", "intermediates": ["France"]} for text in TEXTS[:3]]
    (folder / "lens-eval-multihop.json").write_text(json.dumps({"items": items}))

    requests, results = [], []
    for number, text in enumerate(TEXTS[:8], 1):
        body = {"messages": [{"role": "user", "content": text}]}
        reply = {"message": {"role": "assistant", "content": " ".join(TEXTS[8:12])}}
        requests.append({"custom_id": str(number), "body": body})
        response = {"status_code": 200, "body": {"choices": [reply]}}
        results.append({"custom_id": str(number), "response": response})
    for name, records in (("requests", requests), ("results", results)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))

    fl.save_lens(fl.fit_jacobian(prompts=1), folder / "lens.pt")
    for name, model in (("small", DEFAULT_MODEL), ("large", MODELS[2]), ("qwen", MODELS[2])):
        fl.run(fl.Study(model=model, limit=8), folder / "runs" / name)
    return folder


def examples(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def commands(block):
    """Without the flags for a cluster, which has tests of its own, or for a large model's sizes."""
    block = re.sub(r"--(ray|layers) \S+|--max-new-tokens \d{4,}", "", block.replace("\\\n", " "))
    for line in block.splitlines():
        words = shlex.split(line, comments=True)
        if words and Path(words[0]).name == "forelens":
            yield words[1:]


def is_runnable(language, block):
    return language == "python" or (language == "sh" and any(commands(block)))


@pytest.fixture
def workplace(material, tmp_path, monkeypatch):
    shutil.copytree(material, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.slow if page.name == "findings.md" else ())
        for page in PAGES
        if any(is_runnable(*example) for example in examples(page))
    ],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run_in_order(page, workplace):
    names = {}
    for language, block in examples(page):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "sh":
            for arguments in commands(block):
                status, out, err = forelens(*arguments)
                assert (status, bool(out)) == (0, True), f"{arguments}: {err}"


def test_the_notebook_runs(workplace):
    notebook, names = json.loads((ROOT / "docs" / "tour.ipynb").read_text(encoding="utf-8")), {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert "clipped" in set(names["results"].scores["lens"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
