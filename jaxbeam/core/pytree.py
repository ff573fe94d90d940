"""The base class of every record that passes through `jax.jit`, and the kinds of field it has."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar, dataclass_transform

import jax

Tree = TypeVar("Tree")


def static(**options: Any) -> Any:
    """Marks a field as part of the compiled program: a new value compiles again.

    Returns:
        A dataclass field. `options`, such as `default`, are those of `dataclasses.field`.
    """
    return dataclasses.field(metadata={"static": True}, **options)


def per_example(ndim: int = 0, **options: Any) -> Any:
    """Marks a field of a processor, rule or strategy as a setting that each example carries.

    The caller gives one value of `ndim` axes, or one such row per example. During a search the
    field always holds rows [B, ...], in the order of the scores. Requests that differ only in such
    fields run in one batch.

    Returns:
        A dataclass field. `options`, such as `default`, are those of `dataclasses.field`.
    """
    return dataclasses.field(metadata={"example_ndim": ndim}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, per_example))
class PyTree:
    """A frozen dataclass whose fields are pytree children, unless marked `static()`."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, eq=False)
        jax.tree_util.register_dataclass(cls)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def map_settings(fn: Callable[[str, Any, int], Any], tree: Tree) -> Tree:
    """Returns `tree` with `fn(name, value, ndim)` in each `per_example` field."""

    def visit(node: Any) -> Any:
        if not isinstance(node, PyTree):
            return node
        changes = {}
        for name, ndim in _traced_fields(type(node)):  # type: ignore[arg-type]
            value = getattr(node, name)
            changes[name] = (
                map_settings(fn, value)
                if ndim is None
                else fn(f"{type(node).__name__}.{name}", value, ndim)
            )
        return node.replace(**changes) if changes else node

    if isinstance(tree, PyTree):
        return visit(tree)
    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, PyTree))


@functools.lru_cache(maxsize=256)
def _traced_fields(kind: Any) -> list[tuple[str, int | None]]:
    fields = (field for field in dataclasses.fields(kind) if not field.metadata.get("static"))
    return [(field.name, field.metadata.get("example_ndim")) for field in fields]
