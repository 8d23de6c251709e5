"""How far two readouts overlap on the `report` half, each at its chosen layer.

top token  the share of positions with the same top token, at the published metrics' layers
top 10     the share of top tokens in common, at the `foresight` layers
hits       of the targets that either one holds, the share that both do, at those layers
"""

from itertools import combinations

import numpy as np
import pandas as pd

from forelens.names import FREQUENT, NEXT_TOKEN
from forelens.scoring.arrays import ratio
from forelens.scoring.intervals import mean_interval
from forelens.scoring.material.readouts import Readouts
from forelens.scoring.material.sites import Sites, Span
from forelens.scoring.metrics.foresight import holds_words
from forelens.study import FORESIGHT_LAGS, TOP_K

TOP_TOKEN, TOP_TOKENS, HITS = "top token", f"top {TOP_K}", "hits"


def agreement_table(
    sites: Sites, span: Span, published: Readouts, foresight: Readouts
) -> pd.DataFrame:
    question = sites.question[span.sites]
    targets = sites.targets(span.sites, FORESIGHT_LAGS)
    held = holds_words(sites, foresight, span.sites[targets.row], targets.word).toarray()
    top_token, top_tokens = published.top_token[span.sites], foresight.top_tokens[span.sites]
    lenses = [name.lens for name in foresight.names if name.lens not in (NEXT_TOKEN, FREQUENT)]

    rows = []
    for (a, lens), (b, other) in combinations(enumerate(lenses), 2):
        in_both = (top_tokens[:, a, :, None] == top_tokens[:, b, None, :]).any(axis=2)
        either = held[:, a] | held[:, b]
        overlaps = {
            TOP_TOKEN: (question, top_token[:, a] == top_token[:, b]),
            TOP_TOKENS: (question, in_both.mean(axis=1)),
            HITS: (question[targets.row[either]], held[either, a] & held[either, b]),
        }
        for measure, (owner, overlap) in overlaps.items():
            shares = ratio(np.bincount(owner, overlap), np.bincount(owner))
            figures = np.clip(mean_interval(shares), 0, 1)
            rows.append((lens, other, measure, *figures, np.count_nonzero(~np.isnan(shares))))
    return pd.DataFrame(
        rows, columns=["lens", "other", "measure", "value", "low", "high", "questions"]
    )
