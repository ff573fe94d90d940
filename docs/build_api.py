"""Writes api.md from the docstrings of the public names: python docs/build_api.py"""

import ast
import functools
import inspect
import operator
import pathlib
import re

import jaxbeam
from jaxbeam.text.settings import SETTINGS

# Each name is looked up as a user would, so one that is not public fails here.
SECTIONS = {
    "Searches": "beam_search greedy sample alternatives score Options Result Status SearchTree "
    "Update TokenEvent brevity_penalty_fn beam_step backtrack",
    "Requests": "Engine EngineUpdate PromptCache",
    "Rules": "rules.transformers rules.ctranslate2 rules.axlearn rules.flax rules.in_beam",
    "Processors": " ".join(f"processors.{x}" for x in jaxbeam.processors.__all__ if x.islower())
    + " processors.Catalogue",
    "Models": "models.load models.register models.Family models.Blueprint models.Checkpoint "
    "from_apply Step from_closure from_function ensemble check_model",
    "Flax": "from_linen from_nnx linen.MultiHeadDotProductAttention",
    "Extending": "PyTree static per_example Model Traits Tokens Output CacheNode KVCache Claim "
    "SourceCache processors.Processor processors.Tracker processors.Context processors.Bounds "
    "Rule Pool decode Strategy Frontier Beams Scores",
    "axlearn": "beam_search_decode sample_decode DecodingLayer axlearn.decoder.BaseDecoder "
    "axlearn.decoder.log_probs_from_logits "
    "axlearn.decoding.PrefixMerger axlearn.decoding.StopOnSubsequence "
    "axlearn.decoding.StopOnMaxLength axlearn.decoding.CompositeDecodingCondition "
    "axlearn.logit_modifiers.chain axlearn.logit_modifiers.scale_by "
    "axlearn.logit_modifiers.top_k_logits axlearn.logit_modifiers.top_p_logits",
    "Text": "Pipeline text.hypotheses.Hypothesis plot.search_tree plot.attention",
    "Speech": "speech.SpeechPipeline speech.Transcript speech.Segment speech.AudioError",
}


@functools.cache
def definitions(path):
    module = ast.parse(pathlib.Path(path).read_text(encoding="utf-8"))
    return {getattr(node, "name", None): node for node in module.body}


def definition(name):
    public = inspect.unwrap(operator.attrgetter(name)(jaxbeam))
    return definitions(inspect.getsourcefile(public))[public.__name__]


def signature(node):
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"`{node.name}({re.sub(r'^(self|cls)(, )?', '', ast.unparse(node.args))})`"


def as_markdown(docstring):
    """Turns the indented entries under "Args:" and the like into a list."""
    text, _, example = (docstring or "").partition("\n\nExample:\n")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}(\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"\n {4}", " ", text)
    return text + (f"\n\n```pycon\n{inspect.cleandoc(example)}\n```" if example else "")


def members(node):
    for item, following in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(item, ast.FunctionDef) and ast.get_docstring(item):
            if not item.name.startswith("_") or item.name in ("__call__", "__len__"):
                is_property = "property" in map(ast.unparse, item.decorator_list)
                title = f"`{item.name}`" if is_property else signature(item)
                yield f"- {title}: {' '.join(ast.get_docstring(item).split())}"
        elif isinstance(item, ast.Assign | ast.AnnAssign):
            name = ast.unparse(item.target if isinstance(item, ast.AnnAssign) else item.targets[0])
            if isinstance(following, ast.Expr):
                yield f"- `{name}`: {' '.join(following.value.value.split())}"
            elif "Attributes:" not in ast.get_docstring(node):
                yield f"- `{name}`"


def page():
    parts = [
        "# API reference",
        "Written from the docstrings by `python docs/build_api.py`. Examples import `jax`, "
        "`jax.numpy as jnp` and `jaxbeam as jb`.",
        "Shapes: B examples, K beams, rows = B × K, N results, V vocabulary, P prompt tokens, "
        "T new tokens, t tokens in one call of a model, S keys, H query heads, G key heads, D a "
        "head's size, and M any other count.",
    ]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for node in map(definition, names.split()):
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
        "Of `Pipeline`, config files and the command. Those above `strategy` are for `load`.",
        "\n".join(rows),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
