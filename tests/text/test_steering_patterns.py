"""The automata of patterns and schemas, with `re` and `jsonschema` as the judges."""

import itertools
import json
import random
import re

import jsonschema
import numpy as np
import pytest

from jaxbeam.processors.automaton import NEVER, distances
from jaxbeam.text.steering import expressions, regex, schema
from jaxbeam.text.steering.automata import TooLargeError


def of_regex(pattern):
    return expressions.compiled(regex.Reader("regex").read(pattern))


def of_schema(fields):
    return expressions.compiled(schema.Reader().read(json.dumps(fields)))


def accepts(automaton, text):
    return automaton.accepting[automaton.after(automaton.start, text.encode())]


def draws(automaton, count):
    """Yields accepted texts, by walks that are as likely to take any edge as any other."""
    rng, table = random.Random(0), automaton.table
    distance = distances(table, np.flatnonzero(automaton.accepting).tolist())
    for _ in range(count):
        state, text = automaton.start, b""
        while True:
            bound = NEVER if len(text) < 60 else distance[state]
            ways = [x for x in set(table[state].tolist()) if distance[x] < bound]
            if not ways or (automaton.accepting[state] and rng.random() < 0.2):
                break
            following = rng.choice(ways)
            text += bytes([rng.choice(np.flatnonzero(table[state] == following))])
            state = following
        yield text.decode()


def random_pattern(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "é", ".", "[^a]", "[aé]", r"\s", "^", "$", r"\Z", r"\A", ""])
    a, b = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    forms = ["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "(?:{})+?{}", "(?:{}){{1,2}}{}", "(?={}){}"]
    forms += ["(?!{}){}", "{}(?<!a){}", "(?m:{}){}", "(?s:{}){}", r"{}(?a:\b){}", r"{}(?a:\B){}"]
    return rng.choice(forms).format(a, b)


def test_random_patterns_mean_what_they_do_in_re():
    rng = random.Random(0)
    texts = ["".join(x) for n in range(4) for x in itertools.product("abé\n", repeat=n)]
    for pattern in (random_pattern(rng, 3) for _ in range(200)):
        automaton = of_regex(pattern)
        for text in texts:
            assert accepts(automaton, text) == bool(re.fullmatch(pattern, text)), (pattern, text)


@pytest.mark.parametrize(
    "pattern",
    [r"^\d{2}$", r"\w\b.?", r"(?a)\w\W", "(?i)[k-s]ß?", "(?i)ǆ|i", r"[^\W\d]+", "(?x) 東 | 😀 # x"],
)
def test_classes_and_flags_hold_in_every_script(pattern):
    automaton = of_regex(pattern)
    for text in map("".join, itertools.product(["", *"4٤_ \nKſ\u212aẞǅİı東😀𝐀"], repeat=2)):
        assert accepts(automaton, text) == bool(re.fullmatch(pattern, text)), text
    assert all(re.fullmatch(pattern, text) for text in draws(automaton, 20))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(a)\1", "backreference"),
        ("(a)?(?(1)b)", "conditional"),
        ("a*+a", "possessive"),
        ("(?>a)", "atomic"),
        ("(a", "not a regular expression"),
        ("[a-z ]{1,6000}", "too large"),
        ("((a{99}){99}){99}", "too large"),
    ],
)
def test_patterns_are_refused_as_they_are_read(pattern, message):
    with pytest.raises(ValueError, match=message):
        regex.Reader("regex").read(pattern)


def test_an_automaton_that_explodes_is_given_up(monkeypatch):
    monkeypatch.setattr(expressions, "_MOST_WORK", 10_000)
    with pytest.raises(TooLargeError):
        of_regex("[ab]*a[ab]{40}")


def tagged(tag):
    return {"type": "object", "properties": {"kind": {"const": tag}}, "required": ["kind"]}


AS_PYDANTIC_WRITES = {
    "$defs": {
        "Colour": {"enum": ["röt", "青"], "title": "Colour", "type": "string"},
        "Cat": tagged("cat"),
        "Dog": tagged("dog"),
    },
    "properties": {
        "name": {"type": "string", "maxLength": 3, "description": "Any."},
        "age": {"anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}], "default": None},
        "colour": {"$ref": "#/$defs/Colour", "default": "röt"},
        "pet": {
            "discriminator": {"propertyName": "kind"},
            "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
        },
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {}], "maxItems": 2},
        "counts": {"type": "object", "additionalProperties": {"type": "integer"}},
    },
    "required": ["colour"],
    "additionalProperties": False,
    "type": "object",
}


@pytest.mark.parametrize(
    ("fields", "example"),
    [
        (AS_PYDANTIC_WRITES, {"name": 'é"\n', "colour": "青", "pair": [True, {"a": [1.5]}]}),
        ({"type": "object", "properties": {"next": {"$ref": "#"}}}, {"next": {"next": {}}}),
        ({"type": "string", "pattern": '^[a-c"]+$|x\\\\', "minLength": 2, "maxLength": 4}, 'a"'),
        ({"type": "string", "pattern": "^(?!a).(?=.$)"}, "\\b"),
        ({"type": "string", "format": "date"}, "2024-02-29"),
        ({"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 3}, [None] * 3),
        ({"type": "integer", "enum": [1, "1", 7, True], "maximum": 5}, 1),
        ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, 0.25),
        ({"allOf": [{"type": "number", "minimum": 2}, {"type": "integer", "minimum": 1}]}, 2),
        ({"required": ["a"], "additionalProperties": {"type": ["null", "boolean"]}}, {"a": None}),
    ],
)
def test_all_that_a_schema_allows_is_valid(fields, example):
    automaton = of_schema(fields)
    assert accepts(automaton, json.dumps(example, ensure_ascii=False))
    judge = jsonschema.Draft202012Validator(fields, format_checker=jsonschema.FormatChecker())
    for text in draws(automaton, 40):
        judge.validate(json.loads(text))


def test_bounds_on_numbers_are_exact():
    rng = random.Random(0)
    texts = [*map(str, range(-125, 125)), *(str(x / 100) for x in range(-300, 300, 5))]
    for kind in ("integer", "number") * 10:
        low, high = sorted(
            rng.choice([rng.randint(-120, 120), rng.randint(-30, 30) / 10]) for _ in "ab"
        )
        names = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        fields = {
            "type": kind,
            **dict(rng.sample(list(zip(names, (low, high), strict=True)), rng.choice([1, 2, 2]))),
        }
        automaton, judge = of_schema(fields), jsonschema.Draft202012Validator(fields)
        for text in texts:
            is_valid = judge.is_valid(json.loads(text)) and (kind == "number" or "." not in text)
            assert accepts(automaton, text) == is_valid, (fields, text)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"multipleOf": 3}}}, "multipleOf"),
        ({"not": {"type": "null"}}, "'not'"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "format": "ipv6"}, "ipv6"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"$ref": "#/$defs/Gone"}, "Gone"),
        ({"type": "text"}, r"wrong at \$.type"),
    ],
)
def test_a_keyword_that_would_not_hold_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        of_schema(fields)
