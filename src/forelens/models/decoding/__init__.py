"""The one decoding loop, behind plain runs, steering and the thinking experiment."""

from forelens.models.decoding.jobs import Branch, Job, LiveEdit
from forelens.models.decoding.loop import decode, decode_all
from forelens.models.decoding.resuming import decode_resumably
from forelens.models.decoding.states import all_states, read_states

__all__ = [
    "Branch",
    "Job",
    "LiveEdit",
    "all_states",
    "decode",
    "decode_all",
    "decode_resumably",
    "read_states",
]
