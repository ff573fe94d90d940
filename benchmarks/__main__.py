"""Times jaxbeam beside CTranslate2, transformers and axlearn's loop, and prints Markdown tables.

Each measurement is a process of its own, and only one runs at a time.
"""

import argparse
import functools
import json
import os
import pathlib
import platform
import statistics
import subprocess
import sys
import tempfile
from importlib import metadata

import huggingface_hub.constants
import numpy as np

from benchmarks import report, workloads
from benchmarks.workloads import CHECKPOINTS

SCRATCH = ("single", "long prompt", "wide")
SEARCH_ALONE = [(32000, 1, 4), (32000, 8, 4), (50257, 8, 8), (128000, 1, 16), (128000, 16, 4)]


def systems(dtype):
    """Maps each column to its worker module and job. `dtype` is that of the unquantised ones."""
    return {
        "CTranslate2": ("peers", {"system": "CTranslate2", "dtype": dtype}),
        "jaxbeam": ("ours", {"system": "jaxbeam", "dtype": dtype}),
        "jaxbeam unbaked": ("ours", {"system": "jaxbeam", "dtype": dtype, "bake": False}),
        "jaxbeam, its rule": ("ours", {"system": "jaxbeam", "dtype": dtype, "rule": "ctranslate2"}),
        "CTranslate2 int8": ("peers", {"system": "CTranslate2", "dtype": "int8"}),
        "jaxbeam int8": ("ours", {"system": "jaxbeam", "dtype": "int8"}),
        "transformers": ("peers", {"system": "transformers", "dtype": dtype, "repeats": 1}),
        "axlearn": ("ours", {"system": "axlearn", "dtype": dtype}),
        "jaxbeam closure": ("ours", {"system": "closure", "dtype": dtype}),
    }


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, names = (
        parser.add_argument,
        [*workloads.TEXT, *workloads.GPT2, *workloads.TASKS, "cold start", "search alone"],
    )
    add(
        "--peers-python",
        default=sys.executable,
        help="a Python with ctranslate2, transformers and torch",
    )
    add("--random-weights", action="store_true", help="real shapes, random values and no network")
    add("--sources", type=pathlib.Path, help="172 English sentences or more; else random ids")
    add("--references", type=pathlib.Path, help="their German translations, for BLEU")
    add(
        "--speech",
        type=pathlib.Path,
        help="a folder with a clip for each line of text.txt (000.wav, ...), and long.wav of all",
    )
    add("--workloads", nargs="+", choices=names, default=names)
    add("--systems", nargs="+", choices=list(systems(None)), default=list(systems(None)))
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--repeats", type=int, default=2, help="timed calls, of which the fastest counts")
    add("--chart", type=pathlib.Path, help="where to draw the chart")
    add("--json", type=pathlib.Path, help="where to save every measurement")
    return parser.parse_args()


def work(arguments, module, job):
    is_peer = job["system"] in ("prepare", "CTranslate2", "transformers", "ctranslate2_script")
    python = arguments.peers_python if is_peer else sys.executable
    done = subprocess.run(
        [python, "-m", f"benchmarks.{module}"],
        input=json.dumps(job),
        capture_output=True,
        text=True,
        cwd=pathlib.Path(__file__).parents[1],
    )
    if done.returncode:
        sys.exit(f"{job['system']} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def lines(path, numbers):
    every = path.read_text(encoding="utf-8-sig").splitlines()
    return [every[number] for number in numbers]


def tokenizer(kind):
    from jaxbeam.models.checkpoint import Checkpoint
    from jaxbeam.text.tokenizer import Tokenizer

    return Tokenizer(Checkpoint(CHECKPOINTS[kind]))


def inputs(arguments, name):
    if name in workloads.GPT2:
        batch, beams, length, limit = workloads.GPT2[name]
        prompts = workloads.random_prompts(batch, length)
        return {
            "kind": "gpt2",
            "prompts": prompts,
            "beams": beams,
            "limit": limit,
            "minimum": limit,
            "one_by_one": False,
        }
    kind, beams, chosen, one_by_one = workloads.TEXT[name]
    job = {"kind": kind, "beams": beams, "one_by_one": one_by_one}
    if kind == "llama":
        job |= dict.fromkeys(("limit", "minimum"), workloads.CHAT_TOKENS)
        if arguments.random_weights:
            return job | {"prompts": workloads.random_prompts(1, 50)}
        prompt = tokenizer(kind).chat([{"role": "user", "content": chosen}], None, False, name)
        return job | {"prompts": [prompt], "texts": [chosen]}
    if arguments.random_weights or not arguments.sources:
        # Nothing would end such outputs, so all get the length of an average translation.
        lengths = np.random.default_rng(0).integers(12, 60, len(chosen))
        rows = workloads.random_prompts(len(lengths), 60)
        prompts = [row[:n] for row, n in zip(rows, lengths, strict=True)]
        return job | {"prompts": prompts, "limit": 40, "minimum": 40}
    texts = [workloads.TASK_PREFIX + line for line in lines(arguments.sources, chosen)]
    job |= {"prompts": list(map(tokenizer(kind).encode, texts)), "texts": texts}
    return job | {"limit": workloads.TRANSLATION_LIMIT, "minimum": 0}


def add_bleu(arguments, runs):
    import sacrebleu

    decode = tokenizer("t5").decode
    for run in runs.values():
        texts = list(map(decode, run["tokens"]))
        run["bleu"] = sacrebleu.corpus_bleu(
            texts, [lines(arguments.references, range(len(texts)))]
        ).score


def saved_weights(arguments, kind, folder, versions):
    """Returns the folder that holds a model in both formats, after making it if need be."""
    if not os.path.exists(folder := f"{folder}/{kind}"):
        name = None if arguments.random_weights else CHECKPOINTS[kind]
        job = {"system": "prepare", "kind": kind, "name": name, "folder": folder}
        versions |= work(arguments, "peers", job)["versions"]
    return folder


def cold_start(arguments, folder, versions):
    """Returns the rows of a table of what new processes wait for."""
    from jaxbeam.models.checkpoint import Checkpoint

    texts = [workloads.TASK_PREFIX + line for line in lines(arguments.sources, range(172))]
    first, second = work(arguments, "cold", {"system": "varied_requests", "texts": texts[148:]})[
        "passes"
    ]
    chat = work(arguments, "cold", {"system": "chat_turns"})

    pathlib.Path(folder, "corpus.txt").write_text("\n".join(texts[:128]), encoding="utf-8")
    command = functools.partial(
        subprocess.run,
        [sys.executable, "-m", "jaxbeam", "--input", f"{folder}/corpus.txt"],
        env=os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": huggingface_hub.constants.HF_HOME},
        capture_output=True,
        check=True,
    )
    _, again, at_first = workloads.measure(command, arguments.repeats)
    script = {
        "system": "ctranslate2_script",
        "folder": saved_weights(arguments, "t5", folder, versions),
        "tokenizer": str(Checkpoint(CHECKPOINTS["t5"]).path("tokenizer.json")),
        "texts": texts[:128],
    }
    theirs = workloads.measure(lambda: work(arguments, "cold", script), arguments.repeats)[1]
    return [
        ["24 varied requests, beyond a second pass", f"{first - second:.1f} s"],
        ["five turns of a chat", ", ".join(f"{x:.1f}" for x in chat["seconds"]) + " s"],
        ["programs that each turn waits for", ", ".join(map(str, chat["waits"]))],
        ["the command on the corpus, first run", f"{at_first:.1f} s"],
        ["the same, later runs", f"{again:.1f} s"],
        ["a CTranslate2 script on the corpus", f"{theirs:.1f} s"],
    ]


def compare(arguments, name, folder, versions):
    job = inputs(arguments, name)
    texts = job.pop("texts", None)
    job["folder"] = saved_weights(arguments, job["kind"], folder, versions)
    runs = {}
    for system in arguments.systems:
        module, settings = systems(arguments.dtype)[system]
        if settings["system"] in ("axlearn", "closure") and name in (*workloads.TEXT, "greedy"):
            continue
        if "rule" in settings and name != "corpus":  # Without EOS, the rules agree.
            continue
        scratch = {"scratch": True} if system == "jaxbeam" and name in SCRATCH else {}
        own = {"texts": texts} if settings["system"] == "jaxbeam" else {}
        runs[system] = work(
            arguments, module, {"repeats": arguments.repeats} | job | settings | scratch | own
        )
        print(f"{name}, {system}: {runs[system]['seconds']:.2f} s", file=sys.stderr)
    if name == "corpus" and arguments.references and not job["minimum"]:
        add_bleu(arguments, runs)
    return runs


def word_error_rate(texts, references):
    import jiwer
    from transformers import WhisperTokenizer

    normalize = WhisperTokenizer.from_pretrained(CHECKPOINTS["whisper"]).normalize
    return 100 * jiwer.wer(list(map(normalize, references)), list(map(normalize, texts)))


def compare_task(arguments, name, folder):
    kind, references = workloads.TASKS[name], None
    if kind == "bart":
        size = workloads.LINES_PER_ARTICLE
        spans = (range(i * size, (i + 1) * size) for i in range(workloads.ARTICLES))
        inputs = [" ".join(lines(arguments.sources, span)) for span in spans]
    else:
        said = (arguments.speech / "text.txt").read_text(encoding="utf-8").splitlines()
        clips = {f"{i:03}": said[i] for i in range(workloads.CLIPS)}
        chosen = clips if name == "clips" else {"long": " ".join(said)}
        inputs = [str(arguments.speech.resolve() / f"{stem}.wav") for stem in chosen]
        references = list(chosen.values())
    job, runs = {"kind": kind, "folder": f"{folder}/{kind}"}, {}
    for system in arguments.systems:
        settings = systems(arguments.dtype)[system][1]
        if settings["system"] not in ("CTranslate2", "jaxbeam") or "rule" in settings:
            continue
        if settings["system"] == "CTranslate2" and not os.path.exists(job["folder"]):
            work(arguments, "tasks", job | {"system": "prepare"})
        run = work(
            arguments, "tasks", job | settings | {"inputs": inputs, "repeats": arguments.repeats}
        )
        runs[system] = run | (
            {"wer": word_error_rate(run["texts"], references)} if references else {}
        )
        print(f"{name}, {system}: {run['seconds']:.2f} s", file=sys.stderr)
    return runs


def main():
    arguments = parse_arguments()
    versions = {name: metadata.version(name) for name in ("jax", "flax")}
    with tempfile.TemporaryDirectory() as folder:
        results = {
            name: compare(arguments, name, folder, versions)
            for name in arguments.workloads
            if name in (*workloads.TEXT, *workloads.GPT2)
        }
        given = {"bart": arguments.sources, "whisper": arguments.speech}
        tasks = {
            name: compare_task(arguments, name, folder)
            for name, kind in workloads.TASKS.items()
            if name in arguments.workloads and given[kind] and not arguments.random_weights
        }
        has_text = arguments.sources and not arguments.random_weights
        is_timed = has_text and "cold start" in arguments.workloads
        waits = cold_start(arguments, folder, versions) if is_timed else []
    if arguments.json:
        arguments.json.write_text(json.dumps(results | tasks))
    print(f"{os.cpu_count()} cores, {platform.machine()}; {versions}\n")
    if results:
        report.print_tables(results)
    if tasks:
        report.print_tasks(tasks)
    if waits:
        report.print_table(["Cold start", ""], waits)
    if arguments.chart:
        report.draw(results | tasks, arguments.chart)
    if "search alone" in arguments.workloads:
        rows, ratios = [], []
        for vocab, batch, beams in SEARCH_ALONE:
            run = work(
                arguments,
                "ours",
                {"system": "search alone", "vocab": vocab, "batch": batch, "beams": beams},
            )
            ratios.append(run["axlearn"] / run["jaxbeam"])
            times = [f"{1000 * run[name]:.1f}" for name in ("axlearn", "jaxbeam")]
            rows.append([f"{vocab}, {batch}, {beams}", *times, f"{ratios[-1]:.1f}×", run["same"]])
        rows.append(["geometric mean", "", "", f"{statistics.geometric_mean(ratios):.1f}×", ""])
        report.print_table(["V, B, K", "axlearn, ms", "jaxbeam, ms", "ratio", "same tokens"], rows)


main()
