"""Time each stage beside its peer: `python -m benchmarks --help`."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.measuring import HEADER, describe_machine
from benchmarks.stages import SLOW_STAGES, STAGES, run_stage
from benchmarks.subjects import SHAPES


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "stages",
        nargs="*",
        metavar="STAGE",
        help=f"default: {' '.join(STAGES)}; on request: {' '.join(SLOW_STAGES)}",
    )
    parser.add_argument("--shape", choices=SHAPES, help="default: qwen3-8b on a GPU, else smollm2")
    parser.add_argument("--peer-python", help="the Python of an environment with TransformerLens")
    parser.add_argument("--memory-cap", type=float, metavar="GB", help="cap the GPU's allocator")
    options = parser.parse_args()
    if unknown := set(options.stages) - {*STAGES, *SLOW_STAGES}:
        parser.error(f"no such stage: {', '.join(unknown)}")
    print(describe_machine(), HEADER, sep="\n\n", flush=True)
    for name in options.stages or STAGES:
        # A process for each stage keeps its first call cold, and its memory its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(run_stage, name, options).result()


if __name__ == "__main__":
    main()
