"""Which positions of a trace are read."""

from forelens.records import Trace
from forelens.seeds import stream
from forelens.study import Study

# Earlier states serve as attention sinks, and the Jacobian lens is not fitted on them.
FIRST_POSITION = 16


def eligible_positions(trace: Trace, reach: int) -> range:
    """The positions in the thought that have `reach` more tokens of it after them."""
    return range(max(trace.thought_start, FIRST_POSITION), trace.thought_end - reach)


def read_positions(trace: Trace, study: Study) -> list[int]:
    """One seeded draw from each of `study.positions` equal stretches of the eligible positions."""
    eligible = eligible_positions(trace, study.reach)
    if study.positions == "all" or len(eligible) <= study.positions:
        return list(eligible)
    edges = [len(eligible) * stretch // study.positions for stretch in range(study.positions + 1)]
    offsets = stream("positions", study.seed, *trace.key).integers(edges[:-1], edges[1:])
    return [eligible[offset] for offset in offsets]
