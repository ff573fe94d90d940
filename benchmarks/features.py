"""Times each feature and interface of jaxbeam by itself.

Usage: python -m benchmarks.features [options] [interfaces] [growth] [waiting]
"""

import functools
import importlib
import subprocess
import sys
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxbeam as jb
from benchmarks import flax_gpt2, report, workloads
from jaxbeam import processors, rules

KEY, VOCAB, EOS = jax.random.key(0), 50257, 1


def seconds(call, repeats=3):
    return workloads.measure(lambda: jax.block_until_ready(call()), repeats)[1]


def timed(call):
    return timeit.timeit(lambda: jax.block_until_ready(call()), number=1)


def gpt2_search(model, name, search=jb.beam_search, **keywords):
    batch, beams, length, limit = workloads.GPT2[name]
    prompts = workloads.random_prompts(batch, length)
    return functools.partial(
        search,
        model,
        prompts,
        num_beams=beams,
        max_new_tokens=limit,
        min_new_tokens=limit,
        **keywords,
    )


def look_up(table, ids, cache):
    state = (cache * 31 + ids[:, 0]) % 100003
    return table[state % len(table)], state, {"attention": jnp.full((len(ids), 40), 1 / 40)}


def table_model(batch, vocab=VOCAB):
    table = (3 * jax.random.normal(KEY, (61, vocab))).at[:, EOS].set(-30)
    return jb.from_closure(Partial(look_up, table), np.zeros(batch, np.int32), eos_id=EOS)


def options():
    """A table look-up stands in for the model, whose noise would hide what a feature costs."""
    batch, _, _, steps = workloads.GPT2["batch"]
    rng, model, prompts = (
        np.random.default_rng(0),
        table_model(batch),
        workloads.random_prompts(batch, 16),
    )

    def ids(*shape):
        return rng.integers(2, VOCAB, shape).tolist()

    chains = {
        "repetition_penalty": processors.repetition_penalty(1.2),
        "frequency_penalty": processors.frequency_penalty(0.5),
        "no_repeat_ngram": processors.no_repeat_ngram(3),
        "suppress_sequences, 100": processors.suppress_sequences(ids(100, 3)),
        "logit_bias": processors.logit_bias(rng.normal(size=VOCAB)),
        "temperature": processors.temperature(0.7),
        "top_k(50)": processors.top_k(50),
        "top_p(0.9)": processors.top_p(0.9),
        "min_p(0.05)": processors.min_p(0.05),
        "choices, 100,000": processors.choices(ids(100000, steps)),
        "automaton, 100 states": processors.automaton(
            rng.integers(-1, 100, (100, VOCAB)), np.arange(100) == 7
        ),
        "boost_phrases, 100": processors.boost_phrases(ids(100, 3)),
    }
    features = {
        "plain search": {},
        **{
            f"rules.{name}": {"rule": getattr(rules, name)()}
            for name in ("ctranslate2", "axlearn", "in_beam")
        },
        **{name: {"processors": [processor]} for name, processor in chains.items()},
        "required_phrases, 5": {"required_phrases": ids(batch, 5, 3)},
        "num_groups=2": {"num_groups": 2, "diversity_penalty": 1.0},
        "beam sampling": {"prng_key": KEY},
        "forced_prefix": {"forced_prefix": ids(batch, 8)},
        "prefix_bias": {"forced_prefix": ids(batch, 8), "prefix_bias": 0.3},
        "stop_sequences, 4": {"stop_sequences": ids(4, 2)},
        "coverage_penalty": {"coverage_penalty": 0.2},
        "callback": {"callback": lambda event: False},
        "sample, 4 each": {"search": jb.sample, "prng_key": KEY, "num_decodes": 4},
        "sample without replacement": {
            "search": jb.sample,
            "prng_key": KEY,
            "num_decodes": 4,
            "replace": False,
        },
        "alternatives, 4": {"search": jb.alternatives, "num_decodes": 4},
    }
    searches = {
        name: functools.partial(
            keywords.pop("search", jb.beam_search), model, prompts, max_new_tokens=steps, **keywords
        )
        for name, keywords in features.items()
    }
    # In rounds, so that a slow spell of the machine does not fall on one feature.
    rounds = [[seconds(search, 2) / steps for search in searches.values()] for _ in range(3)]
    costs = dict(zip(searches, np.min(rounds, axis=0), strict=True))
    totals = jax.random.normal(KEY, (batch, 4, VOCAB))
    alone = seconds(
        lambda: jb.beam_step(
            np.zeros((batch, 4), np.int32), np.zeros((batch, 4)), totals, num_beams=4, eos_id=EOS
        ),
        20,
    )

    step = (
        seconds(gpt2_search(jb.models.load("openai-community/gpt2", bake_weights=True), "batch"))
        / steps
    )
    rows = [
        [name, f"{1000 * x:.2f}", f"{(x - costs['plain search']) / step:+.1%}"]
        for name, x in costs.items()
    ]
    rows.append(["beam_step, by itself", f"{1000 * alone:.2f}", ""])
    report.print_table(["Feature", "ms per step", f"added to GPT-2's {1000 * step:.0f} ms"], rows)


def interfaces():
    names = ("single", "batch", "long prompt")
    built_in = jb.models.load("openai-community/gpt2", bake_weights=False)

    def streamed(*args, **keywords):
        return list(jb.beam_search.stream(*args, **keywords))[-1].result

    def inside_jit(model, name):
        return functools.partial(jax.jit(lambda model: gpt2_search(model, name)()), model)

    routes = {
        "built-in": (lambda: built_in, gpt2_search),
        "built-in, inside jit": (lambda: built_in, inside_jit),
        "built-in, streamed": (lambda: built_in, functools.partial(gpt2_search, search=streamed)),
        "built-in, shortlist of 5,000": (
            lambda: built_in,
            functools.partial(gpt2_search, shortlist=np.arange(5000)),
        ),
        "ensemble of two": (lambda: jb.ensemble([built_in, built_in]), gpt2_search),
        "Linen, beam-aware": (lambda: flax_gpt2.linen(built_in, True), gpt2_search),
        "Linen, stock": (lambda: flax_gpt2.linen(built_in, False), gpt2_search),
    }
    try:
        importlib.import_module("flax.nnx")
        routes["NNX, beam-aware"] = (lambda: flax_gpt2.with_nnx(built_in, True), gpt2_search)
        routes["NNX, stock"] = (lambda: flax_gpt2.with_nnx(built_in, False), gpt2_search)
    except ImportError:
        print("NNX does not import with these versions, and is left out.\n")
    models = {route: make() for route, (make, _) in routes.items()}
    columns, same = [], dict.fromkeys(routes, True)
    for name in names:
        searches = {route: search(models[route], name) for route, (_, search) in routes.items()}
        outputs = {route: search().to_lists() for route, search in searches.items()}
        same = {route: same[route] and outputs[route] == outputs["built-in"] for route in routes}
        rounds = [[timed(search) for search in searches.values()] for _ in range(2)]
        columns.append([f"{x:.2f}" for x in np.min(rounds, axis=0)])
    report.print_table(
        ["Seconds", *names, "same tokens"], zip(routes, *columns, same.values(), strict=True)
    )


def growth():
    def search(batch=2, beams=5, vocab=25600, length=10):
        model, prompts = table_model(batch, vocab), workloads.random_prompts(batch, length)
        return seconds(lambda: jb.beam_search(model, prompts, num_beams=beams, max_new_tokens=32))

    gpt2 = jb.models.load("openai-community/gpt2", bake_weights=False)
    t5 = jb.Pipeline.load("google-t5/t5-small", bake_weights=False)
    place = "on the second floor, next to the old library"
    sentences = [
        f"{workloads.TASK_PREFIX}Room {n} is {place} that closed last year." for n in range(200)
    ]

    def with_gpt2(beams=4, length=16):
        return seconds(
            lambda: jb.beam_search(
                gpt2,
                workloads.random_prompts(1, length),
                num_beams=beams,
                max_new_tokens=8,
                eos_id=(),
            ),
            1,
        )

    def trie(size):
        seqs = np.random.default_rng(0).integers(2, VOCAB, (size, 6)).tolist()
        return seconds(lambda: processors.choices(seqs), 1)

    pairs = {
        "search alone, beams": (lambda x: search(beams=x), 51, 512),
        "search alone, vocabulary": (lambda x: search(vocab=x), 25600, 256000),
        "GPT-2, beams": (lambda x: with_gpt2(beams=x), 51, 512),
        "GPT-2, prompt": (lambda x: with_gpt2(length=x), 100, 1000),
        "GPT-2, tokens scored": (
            lambda x: seconds(lambda: jb.score(gpt2, [[5]], workloads.random_prompts(1, x)), 1),
            100,
            1000,
        ),
        "T5 Pipeline, sentences": (lambda x: seconds(lambda: t5(sentences[:x]), 1), 20, 200),
        "T5 Pipeline, limit": (
            lambda x: seconds(lambda: t5(sentences[:8], max_new_tokens=x)),
            64,
            512,
        ),
        "building choices": (trie, 10**5, 10**6),
    }
    rows = []
    for name, (run, small, large) in pairs.items():
        a, b = run(small), run(large)
        rows.append([name, f"{small:,} to {large:,}", f"{a:.3f} to {b:.3f}", f"{b / a:.2f}×"])
    report.print_table(["Growth", "Size", "Seconds", "Ratio"], rows)


def waiting():
    model, prompt = table_model(1, vocab=16), np.int32([[2, 3]])
    search = functools.partial(jb.beam_search, max_new_tokens=4)
    jitted = jax.jit(search)
    added = seconds(lambda: search(model, prompt), 50) - seconds(lambda: jitted(model, prompt), 50)
    rows = [["a call outside jit adds", f"{1000 * added:.2f} ms"]]
    for name, arguments in [
        ("jaxbeam --help", ["--help"]),
        ("a second run on one sentence", [workloads.TASK_PREFIX + "Hello."]),
    ]:
        command = functools.partial(
            subprocess.run,
            [sys.executable, "-m", "jaxbeam", *arguments],
            capture_output=True,
            check=True,
        )
        rows.append([name, f"{workloads.measure(command)[1]:.2f} s"])
    # In a process of its own, and from /proc, because a child's ru_maxrss starts at its parent's.
    code = (
        "import jaxbeam.models as m; m.load('openai-community/gpt2'); "
        "print(open('/proc/self/status').read())"
    )
    status = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    rows.append(
        [
            "peak memory loading GPT-2's 523 MB",
            f"{int(status.split('VmHWM:')[1].split()[0]) / 1024:.0f} MB",
        ]
    )
    report.print_table(["Waiting", ""], rows)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (options, interfaces, growth, waiting)}
    for section in sys.argv[1:] or sections:
        sections[section]()
