"""How large batches are. Sizes are rounded up to a few values, because each one compiles."""

import jax
import numpy as np

from jaxbeam.core import machine
from jaxbeam.core.arrays import NO_TOKEN
from jaxbeam.core.model import Model, Traits
from jaxbeam.search.state import LEAST_STOPS, Search, Sizes
from jaxbeam.search.strategy import Strategy

# Enough rows to keep the matrix units busy. With more prompt tokens than this, attention takes most
# of a step, and more rows would only take memory.
_ROWS_AND_TOKENS_ON_CPU, _ROWS_AND_TOKENS_ON_ACCELERATOR = (128, 2**14), (1024, 2**17)
_FEW_ROWS = 16  # A step with this many costs little more than reading the weights.
_TRIFLING_WORK = 2**24  # Rows × weights. Below it, idle rows never cost as much as a compile.
_REFILLS_PER_BATCH = 8


def round_length(length: int) -> int:
    """Rounds up to a multiple of 16, and by at most a quarter above 64."""
    unit = max(16, 1 << max(0, length.bit_length() - 3))
    return -(-length // unit) * unit


def round_sizes(sizes: Sizes, traits: Traits) -> Sizes:
    """Rounds up every width that the model allows to be."""
    context = traits.max_length or 2**31
    is_start_token = sizes.prompt == 1 and traits.takes_source
    prompt = 1 if is_start_token else min(round_length(sizes.prompt), context)
    source = round_length(sizes.source) if traits.pads_source else sizes.source
    output = round_length(sizes.output)
    if traits.pads_left:  # Its padding takes slots, which must fit in the context too.
        prompt = max(sizes.prompt, min(prompt, context - sizes.output))
        output = max(sizes.output, min(output, context - prompt))
    return Sizes(prompt, source, output, min(prompt + output, context))


def most_cache_bytes() -> int:
    """Returns how large a batch's pool may grow before its examples must take turns."""
    return machine.memory_bytes() // 4


def with_room_for_stops(search: Search, batch: int) -> Search:
    """Gives a small search a blank table of stop sequences, and so the program of one with some."""
    if search.stop_sequences.size or batch * search.strategy.num_beams > _FEW_ROWS:
        return search
    return search.replace(stop_sequences=np.full(LEAST_STOPS, NO_TOKEN, np.int32))


def suits_pages(strategy: Strategy) -> bool:
    """Says whether the beams are few enough for each to attend over all its example's pages."""
    return strategy.num_beams <= (16 if strategy.independent else 128)


class Places:
    """Chooses how many places a batch has, for one model and number of beams."""

    def __init__(self, model: Model, num_beams: int, batch_size: int | None) -> None:
        self._num_beams, self._batch_size = num_beams, batch_size
        self._weights = sum(map(np.size, jax.tree.leaves(model)))
        # A function may capture weights that cannot be counted.
        is_tiny = model.traits.regroupable and 32 * num_beams * self._weights < _TRIFLING_WORK
        self._fewest = 8 if is_tiny and num_beams <= 8 else 1

    def most(self, tokens: int) -> int:
        """Returns how many examples to decode at a time, if each comes with this many `tokens`."""
        if self._batch_size is not None:
            return self._batch_size
        on_cpu = jax.default_backend() == "cpu"
        rows, budget = _ROWS_AND_TOKENS_ON_CPU if on_cpu else _ROWS_AND_TOKENS_ON_ACCELERATOR
        return max(1, min(rows // self._num_beams, budget // round_length(tokens)))

    def for_examples(self, examples: int) -> int:
        """Rounds up to a power of two or, where idle rows are dear, to three quarters of one.

        A tiny model, as in a unit test, has one program for up to eight examples.
        """
        size = max(self._fewest, _power_of_two(examples))
        is_dear = size >= 8 and self._are_dear(size, _FEW_ROWS)
        return size * 3 // 4 if is_dear and examples <= size * 3 // 4 else size

    def widen(self, sizes: Sizes, traits: Traits, places: int) -> Sizes:
        """Rounds a paged model's sizes up much further, and furthest for few `places`."""
        if not traits.paged:
            return sizes
        least_prompt = max(64, 1024 * self._fewest // _power_of_two(max(places, self._fewest)))
        if traits.start_id is not None:  # The long input is the source.
            least_prompt = 64
        is_start_token = sizes.prompt == 1 and traits.takes_source
        prompt = 1 if is_start_token else _power_of_two(max(sizes.prompt, least_prompt))
        source = sizes.source and _power_of_two(max(sizes.source, 128))
        output = _power_of_two(max(sizes.output, 256))
        return Sizes(prompt, source, output, prompt + output)

    def fewer(self, size: int, has_queued: bool) -> int:
        """Returns the size that is worth shrinking to as examples end, or 0 if there is none."""
        return size // 4 if self._are_dear(size, _FEW_ROWS * (1 if has_queued else 2)) else 0

    def per_refill(self, size: int) -> int:
        """Returns how many waiting examples start together. Their prompts are read in one pass."""
        return max(1, size // _REFILLS_PER_BATCH)

    def are_few(self, examples: int) -> bool:
        """Says whether so few are best decoded together, however much their lengths differ."""
        return examples < 4 or examples * self._num_beams <= 2 * _FEW_ROWS

    def _are_dear(self, size: int, cheap_rows: int) -> bool:
        rows = size * self._num_beams
        return rows > cheap_rows and rows * self._weights > _TRIFLING_WORK


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
