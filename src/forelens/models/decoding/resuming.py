"""Decode so that what is being written can be shown, saved, and taken up again."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from forelens.models.decoding.jobs import Branch, Job, LiveEdit
from forelens.models.decoding.loop import decode
from forelens.models.model import Model
from forelens.records import Written
from forelens.seeds import digest
from forelens.study import Sampling

REPORT_SECONDS = 0.5


def decode_resumably(
    model: Model,
    jobs: Sequence[Job],
    sampling: Sampling,
    begun: Mapping[str, tuple[int, ...]],
    live: LiveEdit | None = None,
) -> Iterator[tuple[dict[str, Written], dict[int, Branch]]]:
    """Yield what has grown, by key, and the jobs that have finished, by index.

    Each job has one branch, which goes on from its entry in `begun`. A key is a digest of all that
    decides the text, so a text that was begun under other settings is never taken up.
    """
    shared = digest(model.record.identity, vars(sampling), sorted(model.chat.stop_ids))
    keys = [
        digest(shared, list(job.prompt_ids), job.seed, job.max_new_tokens, live and live.label(n))
        for n, job in enumerate(jobs)
    ]
    resumed = [replace(job, begun=[begun.get(k, ())]) for job, k in zip(jobs, keys, strict=True)]
    grown: dict[int, Branch] = {}
    reported = -REPORT_SECONDS
    for advanced in decode(model, resumed, sampling, live=live):
        grown |= {index: branch for index, (branch,) in advanced.items()}
        finished = {index: branch for index, branch in grown.items() if branch.ending}
        due = time.monotonic() - reported >= REPORT_SECONDS
        if due or finished:
            told = grown if due else finished
            yield (
                {keys[n]: Written(tuple(b.output_ids), n in finished) for n, b in told.items()},
                finished,
            )
            grown = {index: branch for index, branch in grown.items() if index not in told}
            reported = time.monotonic() if due else reported
