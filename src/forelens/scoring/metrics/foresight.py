"""`foresight` and `timing`: the share of a position's target words among the top tokens.

For site p and donor d, let T[p, d] be p's targets without the words that d has seen. Then

    value[p] = mean over d of |T[p, d] ∩ top(p)| / |T[p, d]|
    floor[p] = mean over d of |T[p, d] ∩ top(d)| / |T[p, d]|

over the donors that leave a target. The two metrics differ only in their donors. A **trial** is
one word of one T[p, d]. Hits are rare, so they are a sparse [trial, readout] matrix, and each mean
is a product with it.
"""

import numpy as np
from scipy import sparse

from forelens.scoring.arrays import find, paired_keys, ratio, weighted_sums
from forelens.scoring.material.readouts import Readouts
from forelens.scoring.material.sites import BLOCK_SITES, Sites, Span
from forelens.scoring.metrics.outcomes import Outcomes, deviation_scale
from forelens.study import FORESIGHT_LAGS


def foresight_outcomes(
    sites: Sites, readouts: Readouts, donors: np.ndarray, block: Span, lags: range = FORESIGHT_LAGS
) -> Outcomes:
    targets = sites.targets(block.sites, lags)
    lenders = donors[block.sites[targets.row]]  # [target, donor]
    usable = lenders >= 0
    usable[usable] = ~sites.has_seen(
        lenders[usable], targets.word[usable.nonzero()[0]], before_lag=lags.start
    )
    target, slot = usable.nonzero()  # [trial]
    row = targets.row[target]
    hits = holds_words(
        sites,
        readouts,
        np.concatenate([block.sites[targets.row], lenders[usable]]),
        np.concatenate([targets.word, targets.word[target]]),
    )
    own_hits, donor_hits = hits[target], hits[len(lenders) :]

    rows, slots, questions = len(block.sites), donors.shape[1], len(block.questions)
    left = np.bincount(row * slots + slot, minlength=rows * slots).reshape(rows, slots)
    lending = np.count_nonzero(left, axis=1)
    question = sites.question[block.sites] - block.questions.start
    positions = np.bincount(question[lending > 0], minlength=questions)

    # Both sums take the same route, so that equal hits give a lift of exactly 0.
    trial, share = np.arange(len(row)), 1 / left[row, slot]
    over_donors = weighted_sums(row, trial, share / lending[row], (rows, len(trial)))
    value, floor = (over_donors @ own_hits).toarray(), (over_donors @ donor_hits).toarray()
    over_sites = weighted_sums(question, np.arange(rows), np.ones(rows), (questions, rows))

    scale = ratio(deviation_scale(lending), positions[question], empty=0)  # [site]
    lender = question[:, None] * slots + np.arange(slots)  # [site, donor]
    scores = weighted_sums(
        lender[row, slot], trial, scale[row] * share, (questions * slots, len(trial))
    )
    lent = left.nonzero()[0]
    floors = weighted_sums(lender[left > 0], lent, scale[lent], (questions * slots, rows))
    deviations = (scores @ donor_hits).toarray() - floors @ floor

    return Outcomes(
        value=ratio(over_sites @ value, positions[:, None]),
        floor=ratio(over_sites @ floor, positions[:, None]),
        deviations=deviations.reshape(questions, slots, len(readouts.names)),
        positions=positions,
        targets=np.bincount(question[targets.row[usable.any(axis=1)]], minlength=questions),
    )


def holds_words(
    sites: Sites, readouts: Readouts, at: np.ndarray, words: np.ndarray
) -> sparse.csr_array:
    """[i, readout]: whether `words[i]` is among the top tokens at site `at[i]`."""
    asked, which = np.unique(paired_keys(at, words), return_inverse=True)
    word_of = sites.words.of_token
    is_asked = np.zeros(len(word_of), bool)
    is_asked[words] = True
    may_hit = is_asked[word_of]

    rows, columns = [np.empty(0, int)], [np.empty(0, int)]
    involved = np.unique(at)
    for start in range(0, len(involved), BLOCK_SITES):
        chunk = involved[start : start + BLOCK_SITES]
        top = readouts.top_tokens[chunk]
        candidates = np.flatnonzero(may_hit.take(top))
        row, readout = np.divmod(candidates // top.shape[2], top.shape[1])
        found = find(asked, paired_keys(chunk[row], word_of[top.take(candidates)]))
        rows.append(found[found >= 0])
        columns.append(readout[found >= 0])
    cells = np.concatenate(rows), np.concatenate(columns)
    # As booleans, two spellings of a word in one top 10 add up to one hit.
    held = sparse.csr_array(
        (np.ones(len(cells[0]), bool), cells), shape=(len(asked), len(readouts.names))
    )
    return held[which]
