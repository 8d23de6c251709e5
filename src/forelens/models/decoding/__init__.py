"""The one decoding loop, behind plain runs, steering and the thinking experiment."""

from forelens.models.decoding.jobs import Branch, Job, LiveEdit
from forelens.models.decoding.loop import decode, decode_all

__all__ = ["Branch", "Job", "LiveEdit", "decode", "decode_all"]
