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
# Model, beams, the lines of the corpus or else a question, and whether each text is a call.
QUESTION = "I am planning a trip to Vienna in the spring. What should I see there, and why?"
TEXT = {
    "corpus": ("t5", 4, range(128), False),
    "requests": ("t5", 4, range(128, 148), True),
    "chat": ("llama", 4, QUESTION, True),
    "greedy chat": ("llama", 1, QUESTION, True),
}
TASK_PREFIX, TRANSLATION_LIMIT, CHAT_TOKENS = "translate English to German: ", 256, 60
CHECKPOINTS = {
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bart": "facebook/bart-large-cnn",
    "whisper": "openai/whisper-base",
}
TASKS = {"summaries": "bart", "clips": "whisper", "recording": "whisper"}
ARTICLES, LINES_PER_ARTICLE, CLIPS, SPEECH_BEAMS = 4, 16, 8, 5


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


def in_calls(decode, inputs, one_by_one):
    """Returns the outputs of `decode`, from one call or from one for each input."""
    return [decode([x])[0] for x in inputs] if one_by_one else decode(inputs)


def serve(systems):
    """Runs the job on standard input with one of `systems`, and prints what it returns."""
    job = json.load(sys.stdin)
    print(json.dumps(systems[job.pop("system")](**job) | {"peak_mb": peak_megabytes()}))
