"""JSON numbers between two bounds, as expressions."""

import functools
import math
from fractions import Fraction
from typing import Any

from jaxbeam.text.steering.expressions import (
    EMPTY,
    NOTHING,
    Byte,
    Expression,
    chain,
    either,
    literal,
    optional,
)

_DIGITS = 20  # on either side of the point, unless a bound needs more


def number(schema: dict[str, Any], is_integer: bool) -> Expression:
    """Returns the numbers, written without an exponent, that keep to the schema's four bounds."""
    lows = _bounds(schema, "minimum", "exclusiveMinimum", 1, is_integer)
    highs = _bounds(schema, "maximum", "exclusiveMaximum", -1, is_integer)
    stated = [abs(x) for x in (*lows, *highs) if abs(x) > 1e-100]
    places = 0 if is_integer else _DIGITS + max([0, *(-int(math.log10(x)) for x in stated)])
    largest = 10 ** (places + max([_DIGITS, *(len(str(int(x))) + 1 for x in stated)])) - 1
    low = max((math.ceil(x * 10**places) for x in lows), default=-largest)
    high = min((math.floor(x * 10**places) for x in highs), default=largest)
    negative = chain(literal("-"), _magnitudes(max(-high, 1), -low, places))
    return either([_magnitudes(max(low, 0), high, places), negative])


def _bounds(
    schema: dict[str, Any], closed: str, open_: str, inward: int, is_integer: bool
) -> list[Fraction]:
    """Returns the bounds on one side, all as closed ones."""
    for name in (closed, open_):
        if isinstance(bound := schema.get(name), float) and not math.isfinite(bound):
            raise ValueError(f"json_schema has {name} {bound}. Leave it out.")
    bounds = [schema[closed]] if closed in schema else []
    if open_ in schema and is_integer:
        bounds.append(inward * (math.floor(inward * schema[open_]) + 1))
    elif open_ in schema:  # A number that is too near would be read as the bound itself.
        bounds.append(math.nextafter(schema[open_], inward * math.inf))
    return [Fraction(str(x) if abs(x) < 2**53 else x) for x in bounds]


def _magnitudes(low: int, high: int, places: int) -> Expression:
    """Returns the numbers from `low` to `high` units of the last of so many decimal `places`."""
    forms = []
    for whole in range(1, max(1, len(str(high)) - places) + 1):
        size = whole + places
        first, last = max(low, 10 ** (size - 1) if whole > 1 else 0), min(high, 10**size - 1)
        if first <= last:
            forms.append(_between(f"{first:0{size}}", f"{last:0{size}}", whole))
    return either(forms)


@functools.lru_cache(maxsize=4096)
def _between(low: str, high: str, whole: int) -> Expression:
    """Returns the digits from `low` to `high`, with a point after `whole` of them, if not below 0.

    Zeros at the end of the decimals may be left out.
    """
    if not low:
        return EMPTY
    forms, left = [], max(whole - 1, -1)
    first, last, more = int(low[0]), int(high[0]), len(low) - 1
    for digit in range(first, last + 1):
        least = low[1:] if digit == first else "0" * more
        most = high[1:] if digit == last else "9" * more
        forms.append(chain(Byte(1 << ord(str(digit))), _between(least, most, left)))
    digits = chain(literal("." if whole == 0 else ""), either(forms)) if forms else NOTHING
    return optional(digits) if whole <= 0 and not int(low) else digits
