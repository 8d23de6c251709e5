"""Swap the middle entity of two-hop prompts, with every control, and print a Markdown table.

    python -m benchmarks.probe_swap probe-swap.json

The file is `probe-swap.json` of anthropics/jacobian-lens. The outcome is the next token. A small
model answers few prompts rightly, so the implied answer's log probability is given too.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.errors import SettingsError
from forelens.experiments.base import SWAP
from forelens.experiments.effects import JACOBIAN, LOGIT, effect_of
from forelens.experiments.steering import Arms, Trial, WordFrequencies, arms_of, with_controls
from forelens.lenses.lens import Lens, LogitLens
from forelens.model.chat import Chat
from forelens.model.model import Model
from forelens.pipeline.steerer import Steerer
from forelens.scoring.following import single_token
from forelens.scoring.words import Words
from forelens.settings import DEFAULT_MODEL, Sampling


class Probe(NamedTuple):
    trial: Trial
    answer: int
    swap_answer: int


def probes(
    items: Sequence[Mapping[str, str]], chat: Chat, words: Words
) -> tuple[list[Probe], Counter[str]]:
    """Those that can be run, and how many of the rest were skipped for each reason."""
    entities = {}
    for item in items:
        with suppress(SettingsError):
            pair = [single_token(item[key], chat.vocabulary) for key in ("intermediate", "swap_to")]
            entities[item["name"]] = pair
    skipped = Counter({"an entity of several tokens": len(items) - len(entities)})
    items = [item for item in items if item["name"] in entities]
    # The unrelated word is an entity from another category.
    frequencies = WordFrequencies(words, [[token] for pair in entities.values() for token in pair])
    found = []
    for item in items:
        # A final space belongs to the answer's token, unless the tokenizer keeps it apart.
        texts = (f"{item['prompt'].rstrip()} {item[key]}" for key in ("answer", "swap_answer"))
        right, implied = map(chat.encode_document, texts)
        pairs = enumerate(zip(right, implied, strict=False))
        if (end := next((at for at, (one, two) in pairs if one != two), None)) is None:
            skipped["one answer starts with the other"] += 1
            continue
        middle, other = entities[item["name"]]
        trial = Trial(SWAP, item["name"], 0, right[:end], range(1, end), other, middle=middle)
        alike = [t for i in items if i["category"] == item["category"] for t in entities[i["name"]]]
        trial = with_controls(trial, [*right, *implied, *alike], frequencies, seed=0)
        if trial.skipped:
            skipped[trial.skipped] += 1
        else:
            found.append(Probe(trial, right[end], implied[end]))
    return found, +skipped


def outcomes(
    model: Model, lens: Lens, band: range, words: Words, tried: Sequence[Probe]
) -> Iterator[dict[str, Any]]:
    lenses = {JACOBIAN: lens, LOGIT: LogitLens(band)}
    # A swap moves by the state's own coordinates, so it needs no norms.
    arms = Arms(model, lenses, dict.fromkeys(band, 1.0), [probe.trial for probe in tried])
    for trial, answer, swap_answer in tried:
        ids, edits = list(trial.ids), arms.edits(trial)
        jobs = [
            Job(ids, 1, edits=edits),
            Job([*ids, swap_answer], edits=edits, score_from=len(ids)),
        ]
        greedy, scored = decode_all(model, jobs, Sampling(0))
        written = words.of_token[[branch.output_ids[0] for branch in greedy]]
        implied = [branch.log_probs[0] for branch in scored]
        for row, arm in enumerate(arms_of(SWAP)):
            yield arm._asdict() | {
                "question_id": trial.question_id,
                "known": written[0] == words.of_token[answer],
                "follows": written[row] == words.of_token[swap_answer],
                "stays": written[row] == words.of_token[answer],
                "shift": implied[row] - implied[0],
            }


def table(rows: pd.DataFrame) -> Iterator[str]:
    def share(hits: pd.Series) -> str:
        effect = effect_of(hits, share=True)
        return f"{effect.mean:.0%} [{max(effect.low, 0):.0%}, {effect.high:.0%}]"

    yield "| Direction | Dose | Follows the swap | Stays right | Change in log p(implied answer) |"
    yield "|---|---|---|---|---|"
    arms = rows.set_index("question_id").groupby(["direction", "dose"], sort=False)
    for (direction, dose), arm in arms:
        known, shift = arm[arm["known"]], effect_of(arm["shift"])
        shares = [share(known[name]) if len(known) > 1 else "n/a" for name in ("follows", "stays")]
        yield (
            f"| {direction} | {dose:g} | {' | '.join(shares)} | "
            f"{shift.mean:+.2f} [{shift.low:+.2f}, {shift.high:+.2f}] |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="probe-swap.json")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--lens", default="jacobian")
    parser.add_argument(
        "--last-layer",
        type=int,
        default=28,
        help="The band runs from a third of the depth through this layer: a run's chosen one.",
    )
    flags = parser.parse_args()
    steerer = Steerer(flags.model, flags.lens)
    model, words = steerer.model, Words(steerer.model.chat.vocabulary)
    band = range(min(model.blocks // 3, flags.last_layer), flags.last_layer + 1)
    items = json.loads(flags.file.read_text(encoding="utf-8"))["items"]
    tried, skipped = probes(items, model.chat, words)
    rows = pd.DataFrame(outcomes(model, steerer.lens, band, words, tried))
    known = rows.loc[rows["known"], "question_id"].nunique()
    reasons = "; ".join(f"{reason}, {count}" for reason, count in skipped.items()) or "none"
    print(
        f"{model.name}, layers {band[0]} to {band[-1]}. Of {len(items)} prompts, {len(tried)} were "
        f"tried (skipped: {reasons}). Shares are over the {known} that it answers rightly "
        "unedited; the change in log probability is over all that were tried. Brackets are "
        "95% intervals.\n"
    )
    print("\n".join(table(rows)))


if __name__ == "__main__":
    main()
