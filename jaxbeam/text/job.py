"""The command's work on text: output line i belongs to input line i."""

import dataclasses
import math
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Self

import tqdm

from jaxbeam.core import display
from jaxbeam.core.result import Status
from jaxbeam.text import decoding, lines, prompts, scoring
from jaxbeam.text.hypotheses import Hypotheses, Hypothesis
from jaxbeam.text.invocation import Invocation
from jaxbeam.text.pipeline import Pipeline

PROBLEMS = {
    Status.LENGTH: "was cut at the length limit",
    Status.NAN: "is incomplete: the model gave NaN",
    Status.DEAD_END: "is incomplete: the settings banned every next token",
}


@dataclasses.dataclass
class _Line:
    """A line on its way. It has a request to decode or candidates to rank, unless blank or bad."""

    number: int
    label: dict[str, Any] = dataclasses.field(default_factory=dict)
    request: prompts.Request | None = None
    candidates: list[scoring.Candidate] | None = None
    error: str | None = None
    hypotheses: Hypotheses = dataclasses.field(default_factory=Hypotheses)

    def refuse(self, error: Exception) -> Self:
        name = f"Line {self.number}"
        self.error = str(error) if name in str(error) else f"{name}: {error}"
        return self


class Job:
    """Decodes inputs and writes them to standard output as it goes."""

    def __init__(self, pipeline: Pipeline, invocation: Invocation) -> None:
        if invocation.format not in ("text", "jsonl"):
            raise ValueError(
                f"--format {invocation.format} is for speech, and this model reads text."
            )
        if invocation.output_dir is not None:
            raise ValueError("--output-dir is for speech, and this model reads text.")
        self._pipeline, self._parts, self._invocation = pipeline, pipeline.parts, invocation
        self._values = pipeline.settings()
        self._has_failed = False

    def run(self) -> int:
        """Decodes the arguments, or the lines of a file or of standard input.

        Returns:
            The exit status: 1 if a line was refused, and otherwise 0.
        """
        texts, path = self._invocation.texts, self._invocation.path
        if self._invocation.input_format == "text":  # No line can mend a fault in the settings.
            probe = prompts.request(self._parts, "a", self._values, 0, "Even a line of one letter")
            decoding.plan(self._parts, probe.prompts).call()
        if texts:
            return self._decode(enumerate(texts, 1), len(texts))
        total = None
        if path and path != "-" and os.path.isfile(path):
            with open(path, "rb") as file:
                total = lines.count(file)
        # Never closed: the reading thread may be waiting on it when the command ends.
        source = open(os.dup(0) if path in (None, "-") else path, "rb")  # noqa: SIM115
        return self._decode(lines.read(source), total)

    def _decode(self, numbered: Iterable[tuple[int, str | ValueError]], total: int | None) -> int:
        # On a terminal, the output itself shows the progress.
        quiet = not (sys.stderr and sys.stderr.isatty()) or sys.stdout.isatty()
        with tqdm.tqdm(total=total, unit=" lines", disable=quiet) as progress:
            for batch in lines.batches(numbered):
                read = [self._read(number, content) for number, content in batch]
                for line in (
                    self._streamed(read) if self._invocation.stream else self._at_once(read)
                ):
                    print(self._format(line), flush=True)
                    if problem := line.error or _problem(line):
                        progress.write(f"jaxbeam: {display.visible(problem)}", file=sys.stderr)
                    self._has_failed |= line.error is not None
                    progress.update()
        return int(self._has_failed)

    def _read(self, number: int, content: str | ValueError) -> _Line:
        line, name = _Line(number), f"Line {number}"
        try:
            if isinstance(content, ValueError):
                raise content
            if self._invocation.input_format == "jsonl" and content.strip():
                self._read_record(line, lines.record(content), name)
            elif content.strip():
                # Nobody sees the spaces at the end of a file's line, but a model does.
                content = content if self._invocation.texts else content.rstrip(" \t")
                line.request = prompts.request(self._parts, content, self._values, number - 1, name)
        except (ValueError, TypeError) as error:
            line.refuse(error)
        return line

    def _read_record(self, line: _Line, fields: dict[str, Any], name: str) -> None:
        line.label = {"id": fields.pop("id")} if "id" in fields else {}
        given, candidates, own = lines.split(fields)
        values = self._pipeline.layered(own) if own else self._values
        if candidates is not None:
            line.candidates = scoring.read(self._parts, given, candidates, values, name)
            return
        number = 0 if "seed" in own else line.number - 1
        line.request = prompts.request(self._parts, given, values, number, name)

    def _at_once(self, batch: list[_Line]) -> Iterator[_Line]:
        requests = [line.request for line in batch if line.request]
        try:
            outputs = iter(decoding.decode(self._parts, requests))
        except (ValueError, TypeError) as error:
            # The search has refused some line's settings. Halving finds it, and keeps the others.
            if len(batch) == 1:
                yield batch[0].refuse(error)
            else:
                yield from self._at_once(batch[: len(batch) // 2])
                yield from self._at_once(batch[len(batch) // 2 :])
            return
        lists = [line.candidates for line in batch if line.candidates]
        scored = iter(scoring.scored(self._parts, lists, self._values["batch_size"]))
        for line in batch:
            if line.request:
                line.hypotheses = next(outputs)
            elif line.candidates:
                line.hypotheses = Hypotheses(sorted(next(scored), key=lambda x: -x.score))
            yield line

    def _streamed(self, batch: list[_Line]) -> Iterator[_Line]:
        for line in batch:
            if line.request is None:
                yield from self._at_once([line])
                continue
            try:
                for piece, final in decoding.stream(self._parts, line.request):
                    print(display.visible(piece), end="", flush=True)
                    line.hypotheses = final or Hypotheses()
            except (ValueError, TypeError) as error:
                line.refuse(error)
            yield line

    def _format(self, line: _Line) -> str:
        if self._invocation.format == "text":
            is_written = self._invocation.stream and line.request
            return (
                ""
                if is_written or not line.hypotheses
                else display.visible(line.hypotheses[0].text)
            )
        listed = list(map(as_json, line.hypotheses))
        error = {} if line.error is None else {"error": line.error}
        return display.json_line(line.label | {"hypotheses": listed} | error)


def as_json(hypothesis: Hypothesis) -> dict[str, Any]:
    """Returns a hypothesis as --format jsonl has it."""
    return {
        "text": hypothesis.text,
        "score": hypothesis.score if math.isfinite(hypothesis.score) else None,
        "status": hypothesis.status.name.lower(),
        "tokens": hypothesis.tokens,
    }


def _problem(line: _Line) -> str | None:
    if line.request is None:
        return None
    if not line.hypotheses:
        return f"line {line.number} has no output that meets the constraints."
    best = line.hypotheses[0]
    if best.status not in PROBLEMS:
        return None
    limit = line.request.values["max_new_tokens"] or (
        len(best.tokens) if len(line.request.prompts) == 1 else None
    )
    flag = f", --max-new-tokens {limit}" if best.status == Status.LENGTH and limit else ""
    return f"line {line.number} {PROBLEMS[best.status]}{flag}."
