"""How far bfloat16 and int8 move the built-in models from float32, on real text.

Usage: python -m benchmarks.quality SOURCES REFERENCES
"""

import pathlib
import sys

import numpy as np

import jaxbeam as jb
from benchmarks import report, workloads

MODELS = ["google-t5/t5-small", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SENTENCES = 32


def token_log_probs(name, dtype, sources, references):
    """T5 scores each German reference; a language model, each English line after the last."""
    pipe = jb.Pipeline.load(name, dtype)
    encode = pipe.tokenizer.encode
    if pipe.model.traits.start_id is None:
        prompts, targets = sources[:-1], [" " + line for line in sources[1:]]
    else:
        prompts, targets = [workloads.TASK_PREFIX + line for line in sources], references
    result = jb.score(pipe.model, list(map(encode, prompts)), list(map(encode, targets)))
    return np.asarray(result.token_log_probs)[
        np.arange(result.tokens.shape[-1]) < result.lengths[..., None]
    ]


def main():
    texts = [
        pathlib.Path(path).read_text(encoding="utf-8-sig").splitlines()[:SENTENCES]
        for path in sys.argv[1:3]
    ]
    rows = []
    for name in MODELS:
        exact, *others = (
            token_log_probs(name, dtype, *texts) for dtype in ("float32", "bfloat16", "int8")
        )
        cells = [f"{np.exp(-x.mean()):.2f} (±{np.abs(x - exact).mean():.3f})" for x in others]
        rows.append([name, f"{np.exp(-exact.mean()):.2f}", *cells])
    report.print_table(["Perplexity (mean change per token)", "float32", "bfloat16", "int8"], rows)


main()
