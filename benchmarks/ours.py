"""jaxbeam, and axlearn's loop, which needs the same JAX."""

import functools

import jax
import numpy as np

import jaxbeam as jb
from benchmarks import axlearn_wheel, plain_gpt2
from benchmarks.workloads import CHECKPOINTS, in_calls, measure, serve


def _scratch_megabytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def with_jaxbeam(
    kind,
    folder,
    dtype,
    prompts,
    beams,
    limit,
    minimum,
    repeats,
    one_by_one,
    texts=None,
    bake=None,
    scratch=False,
    rule="transformers",
):
    """Times `Pipeline` where there are `texts`, and otherwise the searches on their ids."""
    keywords = {"max_new_tokens": limit, "min_new_tokens": minimum}
    if beams > 1:
        keywords |= {"num_beams": beams, "rule": getattr(jb.rules, rule)()}
    if texts:
        strategy = "beam" if beams > 1 else "greedy"
        pipe = jb.Pipeline.load(
            CHECKPOINTS[kind], dtype, bake_weights=bake, strategy=strategy, chat=kind == "llama"
        )
        inputs, prepare = texts, functools.partial(pipe.prepare, **keywords)

        def decode(texts):
            return [hypotheses[0].tokens for hypotheses in pipe(texts, **keywords)]
    else:
        model = jb.models.load(f"{folder}/checkpoint", dtype, bake_weights=bake)
        search, keywords["return_extras"] = jb.beam_search if beams > 1 else jb.greedy, False
        inputs, prepare = prompts, functools.partial(search.prepare, model, **keywords)

        def decode(prompts):
            return [hypotheses[0] for hypotheses in search(model, prompts, **keywords).to_lists()]

    output, seconds, first = measure(
        lambda: in_calls(decode, inputs, one_by_one),
        repeats,
        warm_up=lambda: in_calls(lambda x: [prepare(x)], inputs, one_by_one),
    )
    report = {"tokens": output, "seconds": seconds, "compile": first - seconds}
    if scratch:  # Of the whole search as one program, with room for the worst case.
        whole = jax.jit(functools.partial(search, **keywords))
        report["scratch_mb"] = _scratch_megabytes(whole.lower(model, np.int32(prompts)).compile())
    return report


def with_closure(beam_search_decode, kind, folder, dtype, prompts, beams, limit, repeats, **_):
    inputs = jb.models.load(f"{folder}/checkpoint", dtype).params, np.int32(prompts)
    decode = jax.jit(functools.partial(plain_gpt2.decode, beam_search_decode(), beams, limit))
    output, seconds, first = measure(lambda: decode(*inputs).tolist(), repeats)
    scratch = _scratch_megabytes(decode.lower(*inputs).compile())
    return {"tokens": output, "seconds": seconds, "compile": first - seconds, "scratch_mb": scratch}


def search_alone(vocab, batch, beams, steps=64):
    """Times both loops on a model that is a table look-up."""
    table = (
        jax.nn.log_softmax(3 * jax.random.normal(jax.random.key(0), (61, vocab))).at[:, 1].set(-1e4)
    )
    inputs = np.pad(np.arange(2, batch + 2, dtype=np.int32)[:, None], [(0, 0), (0, steps - 1)])

    def run(beam_search_decode, table, inputs):
        def look_up(ids, cache):
            state = (cache["state"] * 31 + ids[:, 0]) % 100003
            return table[state % len(table)], {"state": state}

        zeros = np.zeros(batch, np.int32)
        return beam_search_decode(
            inputs=inputs,
            time_step=zeros,
            cache={"state": zeros},
            tokens_to_scores=look_up,
            eos_id=1,
            num_decodes=beams,
        ).live_sequences

    report, outputs = {}, []
    for name, fn in [
        ("axlearn", axlearn_wheel.decoding().beam_search_decode),
        ("jaxbeam", jb.beam_search_decode),
    ]:
        jitted = jax.jit(functools.partial(run, fn))
        output, report[name], _ = measure(
            lambda jitted=jitted: np.asarray(jitted(table, inputs)), 5
        )
        outputs.append(output)
    return report | {"same": bool(np.array_equal(*outputs))}


if __name__ == "__main__":
    serve(
        {
            "jaxbeam": with_jaxbeam,
            "axlearn": functools.partial(
                with_closure, lambda: axlearn_wheel.decoding().beam_search_decode
            ),
            "closure": functools.partial(with_closure, lambda: jb.beam_search_decode),
            "search alone": search_alone,
        }
    )
