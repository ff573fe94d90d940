"""What is timed, and how. Workers in either environment import this, so it needs only NumPy."""

import json
import resource
import sys
import time

import numpy as np

# Batch, beams, prompt tokens, new tokens. EOS is banned, so that every system takes every step.
GPT2 = {
    "single": (1, 4, 16, 32),
    "batch": (8, 4, 16, 32),
    "long prompt": (1, 8, 512, 32),
    "wide": (1, 16, 16, 64),
    "very wide": (1, 64, 16, 32),
    "long output": (1, 4, 16, 256),
    "greedy": (1, 1, 16, 32),
}
CORPUS_SENTENCES, CORPUS_BEAMS, CORPUS_LIMIT = 128, 4, 256
TASK_PREFIX = "translate English to German: "


def random_prompts(batch, length):
    return np.random.default_rng(0).integers(5, 30000, (batch, length)).tolist()


def measure(call, repeats=3, warm_up=None):
    """Returns the last output, the fastest of `repeats` calls, and the time of the first call."""
    times = []
    for attempt in [warm_up or call] + [call] * repeats:
        start = time.perf_counter()
        output = attempt()
        times.append(time.perf_counter() - start)
    return output, min(times[1:]), times[0]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )


def serve(systems):
    """Runs the job on standard input with one of `systems`, and prints what it returns."""
    job = json.load(sys.stdin)
    print(json.dumps(systems[job.pop("system")](**job) | {"peak_mb": peak_megabytes()}))
