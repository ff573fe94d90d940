"""What a new process waits for. Each function here runs in a process of its own."""

import functools
import sys
import threading
import time

from benchmarks.workloads import CHAT_TOKENS, CHECKPOINTS, QUESTION, serve

LIMITS = (40, 64, 100, 200, 33)
STOPS = (None, None, ["."], ["!", "?"], None, [",", " und", " oder"])
FOLLOW_UPS = (
    "Which of those is best for children?",
    "How do I get there?",
    "What does it cost?",
    "And if it rains?",
)


def varied_requests(texts):
    """Translates texts one by one, with varying limits and stop strings, and then again."""
    import jaxbeam as jb

    pipe, passes = jb.Pipeline.load(CHECKPOINTS["t5"]), []
    for _ in range(2):
        start = time.perf_counter()
        for index, text in enumerate(texts):
            pipe(text, max_new_tokens=LIMITS[index % len(LIMITS)], stop=STOPS[index % len(STOPS)])
        passes.append(time.perf_counter() - start)
    return {"passes": passes}


def chat_turns():
    """Returns each turn's seconds, and how many programs it waited for."""
    import jax

    import jaxbeam as jb

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            waits[-1] += threading.current_thread() is threading.main_thread()

    pipe, waits, seconds = jb.Pipeline.load(CHECKPOINTS["llama"]), [], []
    jax.monitoring.register_event_duration_secs_listener(listen)
    history = []
    for question in (QUESTION, *FOLLOW_UPS):
        history.append({"role": "user", "content": question})
        waits.append(0)
        start = time.perf_counter()
        answer = pipe(history, max_new_tokens=CHAT_TOKENS)[0][0].text
        history.append({"role": "assistant", "content": answer})
        seconds.append(time.perf_counter() - start)
    return {"waits": waits, "seconds": seconds}


def ctranslate2_script(folder, tokenizer, texts):
    """What a user of CTranslate2 would write in place of the command."""
    import tokenizers

    from benchmarks.peers import CORES, import_ctranslate2_alone

    ctranslate2, device = import_ctranslate2_alone()
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer)
    engine = ctranslate2.Translator(
        f"{folder}/ctranslate2", device, inter_threads=CORES, intra_threads=1
    )
    translate = functools.partial(engine.translate_batch, beam_size=4, max_batch_size=32)
    for result in translate([list(map(str, x.ids)) for x in tokenizer.encode_batch(texts)]):
        print(tokenizer.decode(list(map(int, result.hypotheses[0]))), file=sys.stderr)
    return {}


if __name__ == "__main__":
    serve({job.__name__: job for job in (varied_requests, chat_turns, ctranslate2_script)})
