"""From settings and prompts to a search, and from its `Result` to hypotheses."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxbeam import processors
from jaxbeam.api.inputs import is_id_lists
from jaxbeam.api.running import SearchFunction
from jaxbeam.core.result import Result, Status
from jaxbeam.engine.call import Call
from jaxbeam.engine.scheduler import Scheduler
from jaxbeam.text import keywords, steering
from jaxbeam.text.hypotheses import Hypotheses, Hypothesis, distinct
from jaxbeam.text.layers import Values
from jaxbeam.text.parts import Parts
from jaxbeam.text.settings import DEFAULT_LIMIT, RANKING

WHOLE_OUTPUT = ("choices", "regex", "json_schema")
"""The constraints that say what all of an output is."""
DEMANDS = (*WHOLE_OUTPUT, "forced_prefix", "require")
"""The constraints that ask for some text."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """One call of a search, `search(model, prompts, **keywords)`, and how to read its result."""

    parts: Parts
    search: SearchFunction[...]
    steered: steering.Steered
    prompts: list[list[int]]
    keywords: dict[str, Any]
    continues_prompt: bool
    special_tokens: bool

    def run(self) -> Result:
        """Runs the search."""
        return self.search(self.parts.model, self.prompts, **self.keywords)

    def call(self) -> Call:
        """Checks the arguments, and returns them as a scheduler takes them."""
        return self.search.read(self.parts.model, self.prompts, **self.keywords)

    def read(self, result: Result) -> list[Hypotheses]:
        """Returns the hypotheses of each prompt, best first."""
        scores, status, lengths = jax.device_get((result.scores, result.status, result.lengths))
        if self.parts.generation.forced_eos_token_id is not None:  # Such an EOS hides a cut.
            limits = np.reshape(self.keywords["max_new_tokens"], (-1, 1))
            status = np.where((status == Status.EOS) & (lengths == limits), Status.LENGTH, status)
        plain = self._plain(is_whole=True)
        each = [
            Hypotheses(
                Hypothesis(self.steered.text(b, ids, plain), ids, float(score), Status(why))
                for ids, score, why in zip(outputs, scores[b][found], status[b][found], strict=True)
            )
            for b, (outputs, found) in enumerate(
                zip(result.to_lists(), status != Status.EMPTY, strict=True)
            )
        ]
        draws_apart = self.search is keywords.SEARCHES["sample"] and "replace" not in self.keywords
        return list(map(distinct, each)) if self.steered.merges_texts and not draws_apart else each

    def stream(self) -> Iterator[tuple[str, Hypotheses | None]]:
        """Yields a lone prompt's best text piece by piece and, with the last, its hypotheses."""
        tokens: list[int] = []
        sent, plain = 0, self._plain(is_whole=False)
        for update in self.search.stream(self.parts.model, self.prompts, **self.keywords):
            tokens += update.tokens[0]
            if update.result is None:
                text, final = self.steered.settled_text(0, tokens, plain), None
            else:
                final = self.read(update.result)[0]
                text = final[0].text if final else ""
            yield text[sent:], final
            sent = max(sent, len(text))

    def _plain(self, is_whole: bool) -> Any:
        return functools.partial(
            self.parts.tokenizer.decode,
            continuing=self.continues_prompt,
            special_tokens=self.special_tokens,
            is_whole=is_whole,
        )


def plan(
    parts: Parts,
    values: Values,
    prompts: Sequence[Sequence[int]],
    numbers: Sequence[int],
    *,
    continues_prompt: bool = False,
    first: int | None = None,
    **extra: Any,
) -> Plan:
    """Returns the search that the settings and the checkpoint's generation config ask for.

    Args:
        parts: The loaded checkpoint.
        values: The resolved settings.
        prompts: The decoder's prompts, with an encoder-decoder's start token.
        numbers: One for each prompt, to seed its samples.
        continues_prompt: The output carries on the prompt's text.
        first: A token that each output starts with, where the prompt is one token.
        **extra: More keywords of the search, such as `source`. Its `processors` come after the
            checkpoint's, and before the user's and the constraints.
    """
    native = {name: values[name] for name in keywords.NATIVE & values.keys()}
    if "required_phrases" in native and values["require"]:
        raise ValueError("require and required_phrases cannot be combined. Give one of them.")
    asked = {field.name: values[field.name] for field in dataclasses.fields(steering.Constraints)}
    steered = steering.steer(
        parts.vocabulary, steering.Constraints(**asked), prompts, continues_prompt
    )
    if "required_phrases" in steered.keywords and values["strategy"] != "beam":
        raise ValueError(f"require with {len(values['require'])} phrases needs strategy 'beam'.")
    steered = steered if native.get("return_prefix", True) else steered.without_prefix()
    prompts = steered.prompts
    options: dict[str, Any] = {"return_extras": False}
    options |= keywords.of_strategy(values, numbers) | steered.keywords
    openings = [[first] if first is not None and len(ids) == 1 else [] for ids in prompts]
    if demands(values):  # They count from the first new token, so this one goes before them.
        prompts = [[*ids, *opening] for ids, opening in zip(prompts, openings, strict=True)]
    elif any(openings):
        options["forced_prefix"] = openings

    limits = [limit(parts, values, len(ids)) for ids in prompts]
    options["max_new_tokens"] = _shared_or_each(limits)
    least = parts.generation.min_length - np.array(list(map(len, prompts)))
    options["min_new_tokens"] = values["min_new_tokens"]
    if values["min_new_tokens"] is None:
        options["min_new_tokens"] = _shared_or_each(least.clip(0, limits).tolist())
    own_minimum = parts.generation.settings.get("min_new_tokens")
    if values["min_new_tokens"] in (None, own_minimum) and is_whole_output(values):
        options["min_new_tokens"] = 0  # The checkpoint's gives way to what the user asks for.

    if "stop_sequences" in native:  # They add to `stop`.
        native["stop_sequences"] = [*options.get("stop_sequences", ()), *native["stop_sequences"]]
    own = [*extra.pop("processors", ()), *native.pop("processors", ())]
    inputs = extra.get("source", prompts)
    chain = _chain(parts, values, inputs if is_id_lists(inputs) else None, own, steered)
    return Plan(
        parts,
        keywords.SEARCHES[values["strategy"]],
        steered,
        [list(ids) for ids in prompts],
        options | {"processors": chain} | extra | native,
        continues_prompt,
        values["special_tokens"],
    )


def is_whole_output(values: Values) -> bool:
    """Says whether a constraint says what all of the output is."""
    return any(values[name] is not None for name in WHOLE_OUTPUT)


def demands(values: Values) -> bool:
    """Says whether a constraint asks for some text."""
    return any(values[name] for name in DEMANDS) or values["json_schema"] is not None


def limit(parts: Parts, values: Values, prompt_length: int, name: str = "The prompt") -> int:
    """Returns `max_new_tokens` after a decoder's prompt, or refuses that by `name`."""
    context, given = parts.model.traits.max_length, values["max_new_tokens"]
    room = 2**31 if context is None else context - prompt_length
    if given is not None and given == parts.generation.settings.get("max_new_tokens") and room > 0:
        return min(given, room)  # A default, which shrinks like ours.
    if given is not None and given > room:
        raise ValueError(
            f"{name} has {prompt_length} tokens, which with max_new_tokens={given} is more than "
            f"the model's context of {context}. Shorten it or lower max_new_tokens."
        )
    if given is not None:
        return given
    if room < 1:
        raise ValueError(
            f"{name} has {prompt_length} tokens, which leaves no room in the model's context of "
            f"{context}. Shorten it."
        )
    total = parts.generation.max_length
    if total is not None and total <= prompt_length:
        raise ValueError(
            f"{name} has {prompt_length} tokens, and the checkpoint's max_length is {total}. Give "
            "max_new_tokens."
        )
    wanted = DEFAULT_LIMIT if total is None else total - prompt_length
    return min(wanted, room, keywords.most_new_tokens(values))


def run_together(calls: Sequence[Call]) -> list[Result]:
    """Runs calls of one example each. Those that differ only in numbers and ids share batches."""
    scheduler, longest = Scheduler(streams=False), max(call.output_length for call in calls)
    names = [scheduler.submit(call, is_shared=True, min_output=longest) for call in calls]
    results: dict[int, Any] = {}
    while len(scheduler):
        results |= {news.name: news.result for news in scheduler.step()}
    return [results[name] for name in names]


def _shared_or_each(numbers: list[int]) -> int | list[int]:
    return numbers[0] if len(set(numbers)) == 1 else numbers


def _chain(
    parts: Parts, values: Values, inputs: Any, own: list[Any], steered: steering.Steered
) -> list[Any]:
    generation, filters = parts.generation, keywords.numeric(values, keywords.FILTERS)
    renormalizes = generation.renormalize_logits and values["strategy"] in RANKING
    renormalize = [processors.renormalize()] * renormalizes
    return [
        *generation.before_penalties(inputs),
        *keywords.numeric(values, keywords.PENALTIES),
        *generation.after_penalties(inputs, parts.model.traits.eos_id, parts.vocab_size),
        *own,
        # After a constraint, it would make the one token that is allowed look certain.
        *([] if filters else renormalize),
        *steered.processors,
        # Filters come last, so that they choose among the tokens that a constraint allows.
        *filters,
        *(renormalize if filters else []),
    ]
