"""Times other people's models under jaxbeam and under their own sampler or `generate`.

python -m benchmarks.other_models gpt2 t5 whisper
"""

import argparse
import functools
import time

import numpy as np

import jaxbeam as jb
from benchmarks import recipes, report

STEPS = 32
WORKLOADS = {"one": [16], "ragged": [256, 200, 128, 8]}  # the lengths of prompts, or of sources


def fastest(*calls):
    """Times each warm call, in turns, so that a noisy spell hits all of them."""
    times = np.zeros((2, len(calls)))
    for repeat, index in np.ndindex(times.shape):
        start = time.perf_counter()
        calls[index]()
        times[repeat, index] = time.perf_counter() - start
    return times.min(0)


def measure(adapted, lengths, beams):
    rng = np.random.default_rng(0)
    prompts = [[2, *rng.integers(200, 30000, n - 1).tolist()] for n in lengths]
    if (source := adapted.source(prompts)) is not None:
        prompts = [[0]] * len(prompts)
    search = jb.greedy if beams == 1 else functools.partial(jb.beam_search, num_beams=beams)
    ours = functools.partial(
        search, adapted.model, prompts, source=source, max_new_tokens=STEPS, eos_id=[]
    )
    theirs, result = adapted.generate(prompts, source, beams, STEPS), ours()
    same = sum(a[0] == b for a, b in zip(result.to_lists(), theirs(), strict=True))
    error = recipes.largest_error(adapted, prompts, source, result)
    own, jaxbeam = fastest(theirs, ours)
    return f"{own:.2f}", f"{jaxbeam:.2f}", f"{own / jaxbeam:.2f}", f"{same}/{len(prompts)}", error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=recipes.BUILDERS.keys() - {"equinox"})
    rows = []
    for name in parser.parse_args().models:
        adapted = recipes.BUILDERS[name](tiny=False)
        for workload, lengths in WORKLOADS.items():
            for beams in (1, 4) if adapted.has_beams else (1,):
                *cells, error = measure(adapted, lengths, beams)
                rows.append([name, workload, beams, *cells, f"{error:.0e}"])
    header = ["Model", "Prompts", "Beams", "Its own, s", "jaxbeam, s", "Ratio", "Same", "Error"]
    report.print_table(header, rows)


if __name__ == "__main__":
    main()
