"""Every setting of `Pipeline`, config files and the command, defined once. It imports no JAX."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

if TYPE_CHECKING:
    from jaxbeam.core.brevity import BrevityPenaltyFn
    from jaxbeam.search.rule import Rule
else:  # Only Python can give these objects, and the searches check them.
    BrevityPenaltyFn = Rule = None

Strategy = Literal["beam", "greedy", "sample", "beam-sample", "distinct", "alternatives"]
Strings = Sequence[str] | str

STRATEGIES: tuple[str, ...] = typing.get_args(Strategy)
BEAMS = ("beam", "beam-sample")
RANKING = (*BEAMS, "alternatives")
SAMPLING = ("sample", "beam-sample", "distinct")
DEFAULT_LIMIT = 256


@dataclasses.dataclass(frozen=True)
class Setting:
    """A setting's meaning, its default, the strategies that can use it, and its type."""

    help: str
    default: Any = None
    strategies: tuple[str, ...] = STRATEGIES
    type: Any = None

    @property
    def kind(self) -> Any:
        """Returns what a flag takes: a plain type, `list` for strings, or a tuple of values."""
        is_union = typing.get_origin(self.type) not in (None, Literal)
        first = typing.get_args(self.type)[0] if is_union else self.type
        if typing.get_origin(first) is Literal:
            return typing.get_args(first)
        return list if self.type == Strings else first


def _for(strategies: tuple[str, ...], text: str) -> Setting:
    return Setting(text, strategies=strategies)


class Naming(TypedDict, total=False):
    """The settings that `Pipeline.load` also takes by position."""

    model: Annotated[str, Setting("A checkpoint's hub name or folder.", "google-t5/t5-small")]
    dtype: Annotated[
        Literal["float32", "bfloat16", "int8"],
        Setting(
            "The last two are approximate. On a CPU they can be slower than float32 before JAX "
            "0.12.",
            "float32",
        ),
    ]


class Loading(TypedDict, total=False):
    """The other settings that are fixed when loading."""

    revision: Annotated[str, Setting("The checkpoint's branch, tag or commit on the hub.")]
    generation_config: Annotated[
        bool, Setting("Whether the checkpoint's own settings for decoding apply.", True)
    ]
    bake_weights: Annotated[
        bool, Setting("Compile the weights in at once, or never. By default, once that repays.")
    ]
    fuse: Annotated[str, Setting("A second checkpoint with the same vocabulary, to decode with.")]
    fuse_weight: Annotated[
        float, Setting("Its share of the log-probabilities; the model has the rest.", 0.5)
    ]


class Decoding(TypedDict, total=False):
    """The settings that a call, or one input of it, may change."""

    strategy: Annotated[
        Strategy, Setting("How to decode; 'distinct' samples without replacement.", "beam")
    ]
    task_prefix: Annotated[str, Setting("Text put before every input.", "")]
    chat: Annotated[
        bool, Setting("Treat each input as a user's message, in the chat template.", False)
    ]
    system: Annotated[str, Setting("The system message of a chat that has none.")]
    tools: Annotated[
        str | Sequence[Any], Setting("The tools of a chat: a list of JSON schemas or functions.")
    ]
    special_tokens: Annotated[
        bool, Setting("Read control tokens in the input, and keep them in the output.", False)
    ]
    split_sentences: Annotated[
        bool, Setting("Decode each sentence of an input by itself, and join the outputs.", False)
    ]
    language: Annotated[
        str, Setting("The language to translate into, or for speech the one that is spoken.")
    ]
    source_language: Annotated[
        str, Setting("The language of the input text; by default the tokenizer's, or English.")
    ]
    task: Annotated[
        Literal["transcribe", "translate"],
        Setting("For speech: write what is said, or translate it into English."),
    ]
    timestamps: Annotated[bool, Setting("For speech: give each segment its start and end.")]
    initial_prompt: Annotated[
        str, Setting("For speech: text to take as said before, whose style and names carry over.")
    ]
    fallback: Annotated[
        bool, Setting("For speech: sample a window anew if it loops or is unlikely.", True)
    ]
    max_new_tokens: Annotated[
        int,
        Setting(
            f"Generated tokens at most. By default the checkpoint's limit or {DEFAULT_LIMIT}, "
            "within the context."
        ),
    ]
    min_new_tokens: Annotated[int, Setting("Generated tokens before the output may end.")]
    max_input_tokens: Annotated[
        int, Setting("Longer inputs are refused. By default, the model's context.")
    ]
    num_beams: Annotated[int, _for(RANKING, "Beams; by default 4, or 1 for alternatives.")]
    num_decodes: Annotated[int, _for((*RANKING, *SAMPLING), "Hypotheses per input.")]
    brevity_penalty: Annotated[
        float | BrevityPenaltyFn,
        _for(
            RANKING,
            "Rank by total / length^this; by default 1. The flax rule has its own formula, and "
            "0.6.",
        ),
    ]
    coverage_penalty: Annotated[float, _for(BEAMS, "Weight of the penalty for unattended input.")]
    rule: Annotated[
        Literal["transformers", "ctranslate2", "axlearn", "flax", "in_beam"] | Rule,
        _for(RANKING, "Whose beam search to run; by default transformers'."),
    ]
    early_stopping: Annotated[
        Literal["true", "false", "never"] | bool, _for(RANKING, "For the transformers rule.")
    ]
    patience: Annotated[float, _for(RANKING, "For the ctranslate2 rule.")]
    num_groups: Annotated[int, _for(BEAMS, "Groups of beams that avoid each other's tokens.")]
    diversity_penalty: Annotated[
        float, _for(BEAMS, "What a token loses for each beam of an earlier group that took it.")
    ]
    min_prob: Annotated[
        float, _for(("alternatives",), "Drop alternatives whose first token is less likely.")
    ]
    seed: Annotated[int, Setting("Makes sampling repeatable. It does not turn sampling on.")]
    temperature: Annotated[float, _for(SAMPLING, "Divides the logits; 0 turns sampling off.")]
    top_k: Annotated[int, _for(SAMPLING, "Sample from this many tokens; 0 for all.")]
    top_p: Annotated[float, _for(SAMPLING, "Sample from the fewest tokens with this probability.")]
    min_p: Annotated[
        float, _for(SAMPLING, "Sample from tokens at least this share as likely as the best.")
    ]
    top_h: Annotated[
        float, _for(SAMPLING, "Sample from the likeliest tokens within this share of the entropy.")
    ]
    typical_p: Annotated[
        float, _for(SAMPLING, "Sample from the most typical tokens with this probability.")
    ]
    epsilon_cutoff: Annotated[float, _for(SAMPLING, "Sample from tokens at least this likely.")]
    eta_cutoff: Annotated[
        float, _for(SAMPLING, "The same, with a floor that sinks where the model is unsure.")
    ]
    repetition_penalty: Annotated[float, Setting("Above 1, tokens seen before are less likely.")]
    presence_penalty: Annotated[float, Setting("Subtracted once from tokens seen before.")]
    frequency_penalty: Annotated[float, Setting("Subtracted for each time a token was seen.")]
    no_repeat_ngram: Annotated[
        int, Setting("No run of this many tokens occurs twice; 0 allows all.")
    ]
    forced_prefix: Annotated[str, Setting("Text that the output starts with.")]
    prefix_bias: Annotated[float, Setting("In (0, 1): favour that text, and do not force it.")]
    heal_prompt: Annotated[
        bool, Setting("Let the model spell the prompt's last token anew, as part of a longer one.")
    ]
    stop: Annotated[Strings, Setting("Text that ends the output.")]
    suppress: Annotated[Strings, Setting("Text that may not occur.")]
    choices: Annotated[Strings, Setting("The output is one of these.")]
    regex: Annotated[str, Setting("The output matches this regular expression.")]
    json_schema: Annotated[
        str | dict[str, Any], Setting("The output is JSON that fits this schema.")
    ]
    require: Annotated[Strings, Setting("A phrase that the output must contain.")]
    boost: Annotated[Strings, Setting("A phrase to favour.")]
    boost_bonus: Annotated[float, Setting("What each token of such a phrase gains.", 1.0)]
    batch_size: Annotated[int, Setting("Inputs decoded at a time. By default it suits the device.")]


def _table(*records: type) -> dict[str, Setting]:
    return {
        name: dataclasses.replace(hint.__metadata__[0], type=hint.__origin__)
        for record in records
        for name, hint in record.__annotations__.items()
    }


LOADING = _table(Naming, Loading)
SETTINGS = LOADING | _table(Decoding)

FROM_TRANSFORMERS = {
    "length_penalty": "brevity_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "num_beam_groups": "num_groups",
    "num_return_sequences": "num_decodes",
    "stop_strings": "stop",
}
"""transformers' names for settings that mean the same here."""

OTHER_NAMES = FROM_TRANSFORMERS | {
    name: ours
    for ours, names in {
        "strategy": "do_sample",
        "num_beams": "beam_size beam_width",
        "num_decodes": "num_hypotheses n n_best best_of",
        "max_new_tokens": "max_length max_tokens max_decoding_length",
        "min_new_tokens": "min_length min_tokens min_decoding_length",
        "max_input_tokens": "max_input_length",
        "forced_prefix": "target_prefix",
        "prefix_bias": "prefix_bias_beta",
        "temperature": "sampling_temperature",
        "top_k": "sampling_topk",
        "top_p": "sampling_topp",
        "stop": "end_token",
        "suppress": "bad_words bad_words_ids suppress_sequences suppress_tokens",
        "require": "force_words force_words_ids",
        "boost": "hotwords",
        "special_tokens": "skip_special_tokens split_special_tokens",
        "heal_prompt": "token_healing",
        "language": "tgt_lang target_language",
        "source_language": "src_lang",
        "timestamps": "return_timestamps",
        "batch_size": "max_batch_size",
    }.items()
    for name in names.split()
}
"""What people who come from other decoders may type, and the setting that they are after."""
