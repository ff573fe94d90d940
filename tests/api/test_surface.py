"""What `help`, an editor and an extender see."""

import doctest
import inspect

import jax
import jax.numpy as jnp
import pytest

import jaxbeam as jb

SEARCHES = [jb.beam_search, jb.greedy, jb.sample, jb.alternatives, jb.decode]
WITH_EXAMPLES = [
    *SEARCHES[:4],
    jb.score,
    jb.Engine,
    jb.from_apply,
    jb.from_closure,
    jb.from_function,
    jb.from_linen,
]


@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_is_a_plain_function_that_spells_out_the_shared_keywords(search):
    assert inspect.isfunction(search)
    parameters = inspect.signature(search).parameters
    assert parameters.keys() >= jb.Options.__annotations__.keys()
    assert inspect.signature(search.stream).parameters == parameters
    for name, parameter in parameters.items():
        assert parameter.annotation is not parameter.empty
        assert parameter.kind is not parameter.VAR_KEYWORD
        if name in jb.Options.__annotations__:
            assert parameter == inspect.signature(jb.greedy).parameters[name]
            assert f"    {name}: " in jb.Options.__doc__


def test_each_public_function_says_what_it_returns():
    public = [
        getattr(module, name)
        for module in (jb, jb.processors, jb.rules, jb.models)
        for name in module.__all__
    ]
    functions = list(filter(inspect.isfunction, public))
    assert len(functions) > 30
    assert [fn.__name__ for fn in functions if "Returns" not in fn.__doc__] == []


@pytest.mark.parametrize("public", WITH_EXAMPLES, ids=lambda public: public.__name__)
def test_docstring_examples(public):
    names = {"jax": jax, "jnp": jnp, "jb": jb}
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert (failed, tried > 0) == (0, True)


def test_names_can_be_found_and_imported():
    from jaxbeam.linen import MultiHeadAttention

    assert MultiHeadAttention is jb.linen.MultiHeadAttention
    assert {"Pipeline", "models", "Engine", "Traits", "Strategy"} <= set(dir(jb))
    with pytest.raises(AttributeError, match="beam_serch"):
        jb.beam_serch  # noqa: B018
