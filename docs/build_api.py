"""Writes api.md from the docstrings: python docs/build_api.py"""

import ast
import functools
import inspect
import pathlib
import re

import jaxbeam
from jaxbeam.text.settings import SETTINGS

SECTIONS = {
    "Searches": {
        "api/searches": "beam_search greedy sample alternatives score",
        "api/options": "Options",
        "core/result": "Result Status SearchTree",
        "api/streaming": "Update",
        "api/callback": "TokenEvent",
        "core/brevity": "brevity_penalty_fn",
        "api/stepping": "beam_step backtrack",
    },
    "Rules": {"rules": "transformers ctranslate2 axlearn in_beam"},
    "Processors": {
        "processors/penalties": (
            "temperature repetition_penalty presence_penalty frequency_penalty logit_bias"
        ),
        "processors/filters": "top_k top_p min_p",
        "processors/bans": "suppress_tokens suppress_sequences no_repeat_ngram",
        "processors/trie": "choices",
        "processors/automaton": "automaton",
        "processors/phrases": "boost_phrases",
        "processors/base": "Processor Tracker Context",
    },
    "Models": {
        "models/loading": "load",
        "api/closures": "from_closure from_function",
        "api/ensemble": "ensemble",
        "api/checker": "check_model",
        "core/model": "Model Traits",
        "core/cache": "CacheNode",
        "core/kv_cache": "KVCache",
    },
    "Flax": {
        "flax/linen_adapter": "from_linen",
        "flax/__init__": "from_nnx",
        "flax/adapter": "adapt",
        "flax/linen": "MultiHeadDotProductAttention",
        "flax/nnx": "MultiHeadAttention",
    },
    "axlearn": {
        "axlearn/decoding": "beam_search_decode sample_decode PrefixMerger",
        "axlearn/decoder": "DecodingLayer BaseDecoder",
        "axlearn/stopping": "StopOnSubsequence StopOnMaxLength CompositeDecodingCondition",
        "axlearn/logit_modifiers": "chain scale_by top_k_logits top_p_logits",
    },
    "Text": {"text/pipeline": "Pipeline Hypothesis", "plot": "search_tree attention"},
}


@functools.cache
def definitions(module):
    source = pathlib.Path(jaxbeam.__file__).parent / f"{module}.py"
    return {
        getattr(node, "name", None): node
        for node in ast.parse(source.read_text(encoding="utf-8")).body
    }


def signature(node):
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"`{node.name}({re.sub(r'^(self|cls)(, )?', '', ast.unparse(node.args))})`"


def as_markdown(docstring):
    """Turns the indented entries under "Args:" and the like into a list."""
    text = re.sub(r"\n {8}", " ", docstring or "")
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}(\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r":\n {4}", ": ", text)


def members(node):
    for item, following in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(item, ast.FunctionDef) and ast.get_docstring(item):
            if not item.name.startswith("_") or item.name == "__call__":
                yield f"- {signature(item)}: {' '.join(ast.get_docstring(item).split())}"
        elif isinstance(
            item, ast.Assign | ast.AnnAssign
        ) and "Attributes:" not in ast.get_docstring(node):
            name = ast.unparse(item.target if isinstance(item, ast.AnnAssign) else item.targets[0])
            note = (
                f": {inspect.cleandoc(following.value.value)}"
                if isinstance(following, ast.Expr)
                else ""
            )
            yield f"- `{name}`{note}"


def page():
    parts = [
        "# API reference",
        "Written from the docstrings by `python docs/build_api.py`.",
        "Shapes: B examples, K beams, N results, V vocabulary, T new tokens, rows = B × K.",
    ]
    for title, modules in SECTIONS.items():
        parts.append(f"## {title}")
        for node in (
            definitions(module)[name] for module, names in modules.items() for name in names.split()
        ):
            is_class, text = isinstance(node, ast.ClassDef), as_markdown(ast.get_docstring(node))
            parts += [
                f"### {node.name}",
                *([text, "\n".join(members(node))] if is_class else [signature(node), text]),
            ]
    rows = ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
    for name, setting in SETTINGS.items():
        values = f" One of: {', '.join(setting.kind)}." if isinstance(setting.kind, tuple) else ""
        rows.append(f"| `{name}` | {setting.default or ''} | {setting.help}{values} |")
    parts += [
        "## Settings",
        "Of `Pipeline`, config files and the command. The first five are fixed when loading.",
        "\n".join(rows),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
