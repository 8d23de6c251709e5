"""What can be timed, by name."""

from benchmarks import edits, fitting, llama_cpp, reading, resampling, studies, thinking, tracking
from benchmarks.subjects import Subject

STAGES = {
    "think": thinking.fixed_lengths,
    "think-tail": thinking.long_tail,
    "think-one": thinking.one_question,
    "llama-cpp": llama_cpp.smollm2,
    "smollm3": llama_cpp.smollm3,
    "read": reading.positions,
    "track": tracking.words,
    "resample": resampling.forced,
    "fit": fitting.one_prompt,
    "edits": edits.fixed_vectors,
    "experiments": edits.experiments,
    "bank": studies.whole_bank,
}
SLOW_STAGES = {
    "think-many": thinking.many_questions,
    "long-thought": studies.long_thought,
    "fit-accuracy": fitting.half_precision,
    "scale": studies.scale,
}


def run_stage(name, options):
    subject = Subject(options.shape, options.peer_python, options.memory_cap)
    for row in (STAGES | SLOW_STAGES)[name](subject):
        print(row, flush=True)
