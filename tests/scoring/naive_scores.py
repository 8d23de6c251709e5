"""The method as plain loops over sets: the slow, obvious twin of `forelens.scoring`."""

import math
import re
from collections import Counter, defaultdict
from functools import cache
from statistics import fmean, variance

from scipy import stats
from Stemmer import Stemmer

from forelens.questions.question_set import split_halves
from forelens.scoring.positions import read_positions
from forelens.scoring.words import Words
from forelens.seeds import digest

stem = cache(Stemmer("english").stemWord)


class NaiveRun:
    def __init__(self, folder):
        self.study = folder.read_manifest().study
        self.questions = {question.id: question for question in folder.read_questions()}
        self.split = split_halves(list(self.questions.values()), self.study.seed)
        self.vocabulary = folder.read_vocabulary()
        words = Words(self.vocabulary)
        self.spelled = {word: words.label(word) for word in words.of_token[words.has_content]}
        self.word = words.of_token.tolist()
        self.traces = {trace.key: trace for trace in folder.read_traces()}
        self.content = {key: words.content_mask(trace.ids) for key, trace in self.traces.items()}
        self.sites = defaultdict(list)
        for key, trace in self.traces.items():
            asked = self.questions[trace.question_id]
            original = next(q for q in self.questions.values() if q.text == asked.text)
            for t in read_positions(trace, self.study):
                self.sites[original.id].append((key, t))
        self.stored = {
            ((row["question_id"], row["sample"]), row["position"], row["lens"], row["layer"]): row
            for row in folder.readings.read().to_pylist()
        }
        self.hidden_by = cache(self.hidden_by)
        self.seen, self.targets = cache(self.seen), cache(self.targets)
        self.donor_sites, self.commonest = cache(self.donor_sites), cache(self.commonest)

    def members(self, half, kind="all"):
        return [
            question_id
            for question_id in self.sites
            if self.split[question_id] == half and kind in ("all", self.questions[question_id].kind)
        ]

    def seen(self, site, first_lag):
        key, t = site
        ids, end = self.traces[key].ids, t + first_lag
        texts = [" " if x in self.vocabulary.special else self.vocabulary.label(x) for x in ids]
        so_far = len("".join(texts[:end]))
        whole = [m[0] for m in re.finditer(r"[^\W\d_]+", "".join(texts)) if m.start() < so_far]
        return {self.word[token] for token in ids[:end]}.union(*map(self.hidden_by, whole))

    def hidden_by(self, whole):
        whole = whole.casefold()
        return {
            word
            for word, text in self.spelled.items()
            if stem(text) == stem(whole) or (len(text) >= 4 and whole.startswith(text))
        }

    def targets(self, site, lags):
        key, t = site
        ids = self.traces[key].ids
        written = {self.word[ids[t + lag]] for lag in lags if self.content[key][t + lag]}
        return written - self.seen(site, lags[0])

    def commonest(self, metric):
        sites = [site for question_id in self.members("select") for site in self.sites[question_id]]
        if metric in ("foresight", "timing"):
            counts = Counter(word for site in sites for word in self.targets(site, range(4, 25)))
        else:
            traces = [self.traces[key] for key in {key for key, _ in sites}]
            counts = Counter(x for t in traces for x in t.ids[t.thought_start : t.thought_end])
        return sorted(counts, key=lambda token: (-counts[token], token))[: self.study.top_words]

    def top(self, site, readout, metric):
        key, t = site
        if readout[0] == "next-token":
            return [self.traces[key].ids[t + 1]]
        if readout[0] == "frequent":
            return self.commonest(metric)
        row = self.stored[key, t, readout[0], -1 if readout[0] == "text" else readout[1]]
        if metric in ("foresight", "timing"):
            return row["top_words"][: self.study.top_words]
        return row["top_ids"]

    def offset(self, site):
        return site[1] - self.traces[site[0]].thought_start

    def donor_sites(self, site, metric):
        question_id, t = next(q for q in self.sites if site in self.sites[q]), site[1]
        if metric == "timing":
            own = self.sites[question_id]
            return [(key, u) for key, u in reversed(own) if key == site[0] and u <= t - 24][:16]
        half = self.split[question_id]
        pool = self.members(half, self.questions[question_id].kind)
        if self.study.donors == "any" or len(pool) < 4:
            pool = self.members(half)
        ring = sorted(pool, key=lambda other: digest("donors", self.study.seed, other))
        place = ring.index(question_id)
        return [
            min(
                self.sites[donor],
                key=lambda s: (abs(self.offset(s) - self.offset(site)), self.offset(s), s[0]),
            )
            for donor in (ring[place + 1 :] + ring[:place])[:16]
        ]

    def pair(self, site, donor, readout, metric, lags):
        """This site's score and the donor's, or None if the donor leaves no target."""
        own, theirs = self.top(site, readout, metric), self.top(donor, readout, metric)
        if metric in ("foresight", "timing"):
            left = self.targets(site, lags) - self.seen(donor, lags[0])
            held = [left & {self.word[token] for token in top} for top in (own, theirs)]
            return [len(words) / len(left) for words in held] if left else None
        future = [self.traces[site[0]].ids[site[1] + lag] for lag in lags]
        return [
            {
                "raw": token in future,
                "skip_next": token in future[1:],
                "not_next": token in future[1:] and token != future[0],
            }[metric]
            for token in (own[0], theirs[0])
        ]

    def question(self, question_id, readout, metric, lags, minus):
        """Its value, floor, donor variance and positions, or None if it has no scored position."""
        positions = []
        for site in self.sites[question_id]:
            pairs = {}
            for slot, donor in enumerate(self.donor_sites(site, metric)):
                if scores := self.pair(site, donor, readout, metric, lags):
                    rival = self.pair(site, donor, minus, metric, lags) if minus else (0, 0)
                    pairs[slot] = (scores[0] - rival[0], scores[1] - rival[1])
            if pairs:
                positions.append(pairs)
        if not positions:
            return None
        values = [fmean(own for own, _ in pairs.values()) for pairs in positions]
        floors = [fmean(theirs for _, theirs in pairs.values()) for pairs in positions]
        return fmean(values), fmean(floors), _donor_variance(positions, floors), len(positions)

    def figures(self, half, kind, readout, metric, lags, minus=None):
        found = [self.question(q, readout, metric, lags, minus) for q in self.members(half, kind)]
        rows = [row for row in found if row]
        figures = dict.fromkeys(["value", "floor", "lift", "low", "high"], math.nan)
        figures |= {"positions": sum(row[3] for row in rows), "questions": len(rows)}
        if rows:
            values, floors, donor_variances, _ = zip(*rows, strict=True)
            lifts = [value - floor for value, floor in zip(values, floors, strict=True)]
            figures |= {"value": fmean(values), "floor": fmean(floors), "lift": fmean(lifts)}
        if len(rows) > 1:
            spread = max(variance(lifts), fmean(donor_variances))
            half_width = stats.t.ppf(0.975, len(rows) - 1) * math.sqrt(spread / len(rows))
            figures |= {"low": fmean(lifts) - half_width, "high": fmean(lifts) + half_width}
        return figures


def _donor_variance(positions, floors):
    k = len(positions[0])
    if k > 1 and all(pairs.keys() == positions[0].keys() for pairs in positions):
        scores = [fmean(pairs[slot][1] for pairs in positions) for slot in positions[0]]
        return variance(scores) * (1 + 1 / k)
    # The number of donors varies, so each position's share is scaled by its own.
    deviations = Counter()
    for pairs, floor in zip(positions, floors, strict=True):
        if (k := len(pairs)) > 1:
            for slot, (_, theirs) in pairs.items():
                deviations[slot] += (theirs - floor) * math.sqrt((1 + 1 / k) / (k - 1))
    return sum((total / len(positions)) ** 2 for total in deviations.values())
