"""The names of halves, kinds and readouts that have a fixed meaning in stored tables."""

SELECT, REPORT = "select", "report"
"""The halves of a study: layers are chosen on the first, and results come from the second."""

ALL_KINDS = "all"

LOGIT, OUTPUT, NEXT_TOKEN, FREQUENT = "logit", "output", "next-token", "frequent"
BASELINES = (OUTPUT, NEXT_TOKEN, FREQUENT)
