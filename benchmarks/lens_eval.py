"""An outside check of the shipped lens: `python -m benchmarks.lens_eval lens-eval-multihop.json`.

The file is from anthropics/jacobian-lens. Each two-hop prompt has an unspoken middle entity, whose
rank is read at the prompt's last token, at whichever layer ranks it best.
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

import forelens as fl
from forelens.lenses.catalog import resolve_lenses
from forelens.lenses.lens import LogitLens
from forelens.lenses.reading import all_states, word_ranks

CUTS = (1, 10, 100)


def main(file, *sources):
    model = fl.load_model()
    lenses = [
        LogitLens(range(model.blocks - 1)),
        *resolve_lenses(["jacobian", *sources], model.name),
    ]
    prompts, words, skipped = [], [], 0
    for item in json.loads(Path(file).read_text(encoding="utf-8"))["items"]:
        for entity in item["intermediates"]:
            try:
                words.append(model.chat.spellings(entity))
            except fl.ForelensError:
                skipped += 1
                continue
            # A trailing space would be a token of its own, after which a model expects a digit.
            prompts.append(model.chat.encode_document(item["prompt"].rstrip()))
    states = all_states(model, prompts, [[len(ids) - 1] for ids in prompts], lenses[0].layers)

    print(f"{len(words)} middle entities; {skipped} of several tokens were skipped.\n")
    print(f"| Lens | {' | '.join(f'Top {cut}' for cut in CUTS)} | Another prompt's, top 10 |")
    print("|---" * (len(CUTS) + 2) + "|")
    others = np.array([[theirs != ours for theirs in words] for ours in words])
    for lens in lenses:
        best = word_ranks(model, [lens], states, words).reshape(-1, len(words), len(words)).min(0)
        shares = " | ".join(_share(best.diagonal() <= cut) for cut in CUTS)
        print(f"| {lens.name} | {shares} | {(best[others] <= 10).mean():.1%} |")


def _share(hits):
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return f"{hits.mean():.0%} [{low:.0%}, {high:.0%}]"


if __name__ == "__main__":
    main(*sys.argv[1:])
