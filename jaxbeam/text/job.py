"""The command's work: output line i belongs to input line i."""

import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

import tqdm

from jaxbeam.core import display
from jaxbeam.core.result import Status
from jaxbeam.text import lines
from jaxbeam.text.pipeline import Hypotheses, Pipeline

_SURELY_SHORT = 100  # Characters. Such lines are checked only when their turn comes.


class Job:
    """Decodes inputs and writes them to standard output as it goes."""

    def __init__(self, pipeline: Pipeline, jsonl: bool, stream: bool) -> None:
        self._pipeline, self._values = pipeline, pipeline.settings()
        self._jsonl, self._stream = jsonl, stream

    def run(self, texts: Sequence[str], path: str | None) -> None:
        """Decodes `texts`, or else the lines of `path` or of standard input."""
        if texts:
            return self._decode(list(self._encode(enumerate(texts, 1))), len(texts))
        total = None
        if path and path != "-" and os.path.isfile(path):
            # A fault in a file is reported at once, and not after hours of decoding.
            with open(path, "rb") as file:
                total = 0
                for total, line in lines.read(file):
                    if len(line) > _SURELY_SHORT:
                        self._prompt(total, line)
        # Never closed: the reading thread may be waiting on it when the command ends.
        source = open(os.dup(0) if path in (None, "-") else path, "rb")  # noqa: SIM115
        self._decode(self._encode(lines.read(source)), total)

    def _prompt(self, number: int, line: str) -> list[int]:
        return self._pipeline.encode(line, self._values, f"Line {number}") if line.strip() else []

    def _encode(self, numbered: Iterable[tuple[int, str]]) -> Iterator[tuple[int, list[int]]]:
        return ((number, self._prompt(number, line)) for number, line in numbered)

    def _decode(self, inputs: Iterable[tuple[int, list[int]]], total: int | None) -> None:
        # On a terminal, the output itself shows the progress.
        quiet = not (sys.stderr and sys.stderr.isatty()) or sys.stdout.isatty()
        with tqdm.tqdm(total=total, unit=" lines", disable=quiet) as progress:
            for batch in lines.batches(inputs):
                for number, hypotheses in (
                    self._streamed(batch) if self._stream else self._at_once(batch)
                ):
                    print(self._format(hypotheses), flush=True)
                    if hypotheses is not None and (problem := self._problem(hypotheses)):
                        progress.write(f"jaxbeam: line {number} {problem}", file=sys.stderr)
                    progress.update()

    def _at_once(
        self, batch: list[tuple[int, list[int]]]
    ) -> Iterator[tuple[int, Hypotheses | None]]:
        prompts = {number: prompt for number, prompt in batch if prompt}
        seeds = [number - 1 for number in prompts]
        outputs = (
            self._pipeline.generate(list(prompts.values()), seeds, self._values) if prompts else []
        )
        by_number = dict(zip(prompts, outputs, strict=True))
        return ((number, by_number.get(number)) for number, _ in batch)

    def _streamed(
        self, batch: list[tuple[int, list[int]]]
    ) -> Iterator[tuple[int, Hypotheses | None]]:
        for number, prompt in batch:
            hypotheses = None
            pieces = self._pipeline.pieces(prompt, number - 1, self._values) if prompt else ()
            for piece, final in pieces:
                print(display.visible(piece), end="", flush=True)
                hypotheses = final
            yield number, hypotheses

    def _format(self, hypotheses: Hypotheses | None) -> str:
        if not self._jsonl:
            return display.visible(hypotheses[0].text) if hypotheses and not self._stream else ""
        listed = [
            {
                "text": x.text,
                "score": x.score if math.isfinite(x.score) else None,
                "status": x.status.name.lower(),
                "tokens": x.tokens,
            }
            for x in hypotheses or ()
        ]
        return display.json_line({"hypotheses": listed})

    def _problem(self, hypotheses: Hypotheses) -> str | None:
        if not hypotheses:
            return "has no output that meets the constraints."
        return {
            Status.LENGTH: (
                f"was cut at the length limit, --max-new-tokens {self._values['max_new_tokens']}."
            ),
            Status.NAN: "is incomplete: the model gave NaN.",
            Status.DEAD_END: "is incomplete: the settings banned every next token.",
        }.get(hypotheses[0].status)
