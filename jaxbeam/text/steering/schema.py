"""A JSON schema as an expression. All its texts are valid, though not every valid text is in it."""

import functools
import itertools
import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from jaxbeam.text.steering import numbers, regex
from jaxbeam.text.steering.automata import TooLargeError
from jaxbeam.text.steering.expressions import (
    ALL,
    ANY_BYTES,
    EMPTY,
    NOTHING,
    Ahead,
    Behind,
    Expression,
    Ranges,
    Repeat,
    chain,
    character,
    either,
    literal,
    optional,
    without,
)

_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_NOTES |= {"$schema", "$id", "$comment", "$defs", "definitions", "discriminator"}
_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
}
_KNOWN = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}.union(*_BY_TYPE.values())
_SCALARS = ("string", "number", "boolean", "null")

_DATE = (
    r"(?!0000)\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(?!0000)(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"([a-z0-9]+(-[a-z0-9]+)*\.)+[a-z]{2,}"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}",
    "uri": rf"https?://{_HOST}(/[\w.~/?=&+-]*)?",
}
_DEEPEST = 3  # how often a reference may nest in itself
_DEEPEST_FREE = 2  # how many arrays and objects may nest where the schema allows any value
_MOST_VALUES = 5000

_SPACE = optional(literal(" "))
_COMMA, _COLON, _QUOTE = chain(literal(","), _SPACE), chain(literal(":"), _SPACE), literal('"')
_ESCAPED = '"\\\b\f\n\r\t'


class _StringReader(regex.Reader):
    """Reads a pattern for the inside of a JSON string."""

    def character(self, ranges: Ranges) -> Expression:
        return _in_string(ranges)

    def anchor(self, kind: str, flags: int) -> Expression:
        if "BOUNDARY" in kind or flags & re.MULTILINE:
            raise self.refusal(r"\b, \B or an anchor for each line")
        if kind.startswith("AT_BEGINNING"):
            return Behind(_OPENING_QUOTE, True)
        newline = optional(literal(r"\n")) if kind == "AT_END" else EMPTY
        return Ahead(chain(newline, _QUOTE, ANY_BYTES), True)

    def behind(self, part: Expression, holds: bool) -> Expression:
        raise self.refusal("a lookbehind")


@functools.lru_cache(maxsize=1024)
def _in_string(ranges: Ranges) -> Expression:
    plain = without(ranges, ((0, 0x20), (0x22, 0x23), (0x5C, 0x5D)))
    escaped = [x for x in _ESCAPED if any(low <= ord(x) < high for low, high in ranges)]
    return either([character(plain), *(literal(json.dumps(x)[1:-1]) for x in escaped)])


_OPENING_QUOTE = chain(optional(chain(ANY_BYTES, character(without(ALL, ((0x5C, 0x5D),))))), _QUOTE)


class Reader:
    """Turns a schema into an expression. `literals` are the characters that a model must spell."""

    def __init__(self) -> None:
        self._patterns = _StringReader("A pattern in json_schema")
        self.literals, self._values = self._patterns.literals, itertools.count()

    def read(self, text: str) -> Expression:
        """Returns the expression for the schema whose JSON is `text`."""
        try:
            import jsonschema
        except ImportError:
            raise ValueError('json_schema needs jaxbeam\'s extra "patterns": install it.') from None
        try:
            self._root = json.loads(text.removeprefix("\ufeff"))
            jsonschema.Draft202012Validator.check_schema(self._root)
        except json.JSONDecodeError as error:
            raise ValueError(f"json_schema is not JSON: {error}.") from None
        except jsonschema.SchemaError as error:
            raise ValueError(
                f"json_schema is wrong at {error.json_path}: {error.message}"
            ) from None
        latest = jsonschema.Draft202012Validator
        self._validator = jsonschema.validators.validator_for(self._root, latest)(self._root)
        return self._value(self._root, ())

    def _value(self, schema: Any, path: tuple[str, ...]) -> Expression:
        """`path` holds the references that led here, and "" for each level of a free value."""
        if next(self._values) > _MOST_VALUES:
            raise TooLargeError
        return either(self._plain(*form) for form in self._forms(schema, path))

    def _forms(self, schema: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, tuple[str, ...]]]:
        """Yields schemas without references or branches, of which a value must fit any one."""
        if schema is False:
            return
        if schema is not True and "$id" in schema and schema is not self._root:
            raise _refusal("$id below its root")
        own = {} if schema is True else {k: v for k, v in schema.items() if not _is_note(k)}
        for keyword in sorted(own.keys() - _KNOWN):
            raise _refusal(f"the keyword {keyword!r}")
        if (reference := own.pop("$ref", None)) is not None:
            if path.count(reference) < _DEEPEST:
                ways, path = [[self._resolved(reference)]], (*path, reference)
            else:
                ways = []
        elif "allOf" in own:
            ways = [own.pop("allOf")]
        elif "anyOf" in own:
            ways = [[branch] for branch in own.pop("anyOf")]
        elif "oneOf" in own:
            ways = [[branch] for branch in own.pop("oneOf")]
            if not all(self._are_apart(a, b) for [a], [b] in itertools.combinations(ways, 2)):
                raise _refusal("a oneOf whose branches differ neither in type nor in a constant")
        else:
            yield own, path
            return
        for parts in ways:
            for forms in itertools.product(*(self._forms(part, path) for part in parts)):
                merged = functools.reduce(_merged, (form for form, _ in forms), own)
                yield from self._forms(merged, max((x for _, x in forms), key=len))

    def _resolved(self, reference: str) -> Any:
        if reference.partition("/")[0] != "#":
            raise _refusal(f"a $ref that is no path within it, {reference!r}")
        schema = self._root
        try:
            for step in urllib.parse.unquote(reference).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                schema = schema[int(name) if isinstance(schema, list) else name]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"json_schema refers to {reference!r}, which it lacks.") from None
        return schema

    def _are_apart(self, first: Any, second: Any) -> bool:
        """Says whether it is plain that no value fits both."""

        def apart(a: Any, b: Any) -> bool:
            for one, other in ((a, b), (b, a)):
                if (values := _listed(one)) is not None:
                    return not any(self._fits(value, other) for value in values)
            common = _common_types(_types(a), _types(b))
            own, others = a.get("properties", {}), b.get("properties", {})
            needed = {*a.get("required", ()), *b.get("required", ())} & own.keys() & others.keys()
            tags = (name for name in needed if self._is_tag(own[name]))
            is_tagged = any(self._are_apart(own[name], others[name]) for name in tags)
            return not common or (common == ["object"] and is_tagged)

        pairs = itertools.product(self._forms(first, ()), self._forms(second, ()))
        return all(apart(a, b) for (a, _), (b, _) in pairs)

    def _is_tag(self, schema: Any) -> bool:
        return all(_listed(form) is not None for form, _ in self._forms(schema, ()))

    def _fits(self, value: Any, schema: Any) -> bool:
        return self._validator.evolve(schema=schema).is_valid(value)

    def _plain(self, schema: dict[str, Any], path: tuple[str, ...]) -> Expression:
        if (values := _listed(schema)) is not None:
            return either(self._constant(value) for value in values if self._fits(value, schema))
        if "type" in schema:
            return either(self._of_type(kind, schema, path) for kind in _types(schema))
        if meant := [kind for kind, keywords in _BY_TYPE.items() if keywords & schema.keys()]:
            return either(self._of_type(kind, schema, path) for kind in meant)
        kinds = (*_SCALARS, "array", "object") if path.count("") < _DEEPEST_FREE else _SCALARS
        return either(self._of_type(kind, {}, (*path, "")) for kind in kinds)

    def _of_type(self, kind: str, schema: dict[str, Any], path: tuple[str, ...]) -> Expression:
        match kind:
            case "object":
                return self._within("{}", self._members(schema, path))
            case "array":
                return self._within("[]", self._items(schema, path))
            case "string":
                self.literals.add('"')
                return chain(_QUOTE, self._string(schema), _QUOTE)
            case "integer" | "number":
                return numbers.number(schema, kind == "integer")
        return either(map(self._constant, [None] if kind == "null" else [True, False]))

    def _constant(self, value: Any) -> Expression:
        text = json.dumps(value, ensure_ascii=False)
        self.literals.update(text)
        return literal(text)

    def _within(self, brackets: str, inside: Expression) -> Expression:
        self.literals.update(brackets)
        return chain(literal(brackets[0]), _SPACE, inside, _SPACE, literal(brackets[1]))

    def _string(self, schema: dict[str, Any]) -> Expression:
        least, most = _counts(schema, "Length")
        if max(least, most or 0) > regex.MOST_CHARACTERS:
            raise _refusal(f"a minLength or maxLength above {regex.MOST_CHARACTERS}")
        forms: list[Expression] = []
        if "format" in schema:
            if schema["format"] not in _FORMATS:
                raise _refusal(f"the format {schema['format']!r}")
            forms.append(self._patterns.read(f"(?a){_FORMATS[schema['format']]}"))
        if "pattern" in schema:  # It may match anywhere in the string.
            anything = Repeat(_in_string(ALL), 0, None)
            forms.append(chain(anything, self._patterns.read(schema["pattern"]), anything))
        if least or most is not None or not forms:
            forms.append(Repeat(_in_string(ALL), least, most))
        return chain(*(Ahead(chain(x, _QUOTE, ANY_BYTES), True) for x in forms[1:]), forms[0])

    def _items(self, schema: dict[str, Any], path: tuple[str, ...]) -> Expression:
        least, most = _counts(schema, "Items")
        if schema.get("uniqueItems") and (most is None or most > 1):
            raise _refusal("uniqueItems")
        if most is not None and least > most:
            return NOTHING
        if "prefixItems" in schema and "prefixItems" not in self._validator.VALIDATORS:
            raise _refusal("prefixItems under a $schema that lacks it")
        heads = [self._value(x, path) for x in schema.get("prefixItems", [])[:most]]
        room = None if most is None else most - len(heads)
        item = NOTHING if room == 0 else self._value(schema.get("items", True), path)
        rest: Expression = Repeat(item, max(1, least - len(heads)), room, _COMMA)
        for count, head in reversed(list(enumerate(heads, 1))):
            more = chain(_COMMA, rest)
            rest = chain(head, optional(more) if count >= least else more)
        return rest if least else optional(rest)

    def _members(self, schema: dict[str, Any], path: tuple[str, ...]) -> Expression:
        """Named properties come in the schema's order. Others come only if none is named."""
        required, other = schema.get("required", []), schema.get("additionalProperties", True)
        named = schema.get("properties", {})
        named = named | {name: other for name in required if name not in named}
        if not named:
            name = self._of_type("string", {}, path)
            return Repeat(chain(name, _COLON, self._value(other, path)), 0, None, _COMMA)
        # From each property on: the members if none has come before, and if some have.
        first: Expression = EMPTY
        later: Expression = EMPTY
        for key, inner in reversed(named.items()):
            member = chain(self._constant(key), _COLON, self._value(inner, path), later)
            first = member if key in required else either([member, first])
            following = chain(_COMMA, member)
            later = following if key in required else either([following, later])
        return first


def _refusal(what: str) -> ValueError:
    return ValueError(f"json_schema has {what}, which cannot be enforced. Write it without.")


def _is_note(keyword: str) -> bool:
    return keyword in _NOTES or keyword.startswith("x-")


def _counts(schema: dict[str, Any], what: str) -> tuple[int, int | None]:
    most = schema.get(f"max{what}")
    return int(schema.get(f"min{what}", 0)), None if most is None else int(most)


def _listed(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _types(schema: dict[str, Any]) -> list[str]:
    kinds = schema.get("type", [*_SCALARS, "array", "object"])
    return [kinds] if isinstance(kinds, str) else kinds


def _common_types(first: list[str], second: list[str]) -> list[str]:
    own, others = ([*x, "integer"] if "number" in x else x for x in (first, second))
    return [kind for kind in dict.fromkeys(own) if kind in others]


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Returns the schema of the values that fit both."""
    for closing, named in (("additionalProperties", "properties"), ("items", "prefixItems")):
        for one, other in ((first, second), (second, first)):
            if closing in one and named in other and one.get(named) != other[named]:
                raise _refusal(f"{closing} and {named} in two schemas for one value")
    merged = first | second
    for keyword in first.keys() & second.keys():
        own, other = first[keyword], second[keyword]
        if keyword == "type":
            merged[keyword] = _common_types(_types(first), _types(second))
        elif keyword == "required":
            merged[keyword] = [*own, *other]
        elif keyword == "properties":
            both = {name: {"allOf": [own[name], other[name]]} for name in own if name in other}
            merged[keyword] = own | other | both
        elif keyword.startswith(("min", "max", "exclusive")):
            merged[keyword] = (max if "min" in keyword.lower() else min)(own, other)
        elif json.dumps(own) != json.dumps(other):
            raise _refusal(f"two values of {keyword} for one value")
    return merged
