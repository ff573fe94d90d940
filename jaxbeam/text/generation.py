"""A checkpoint's generation config. Each field acts as in transformers, or is refused by name."""

from collections.abc import Sequence
from typing import Any

import msgspec

from jaxbeam import processors
from jaxbeam.models.checkpoint import Checkpoint, CheckpointError
from jaxbeam.processors import sequences
from jaxbeam.text import layers, library
from jaxbeam.text.layers import Values
from jaxbeam.text.settings import FROM_TRANSFORMERS, SETTINGS

_USUAL_TOP_K = 50
_DOES_NOTHING = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("token_healing", "remove_invalid_values", "is_assistant"), False),
    "no_repeat_ngram_size": 0,
}
# The model reads the ids. The others say how to compute the tokens, or what else to return.
_NOT_OURS = """
    bos_token_id eos_token_id pad_token_id decoder_start_token_id transformers_version
    use_cache cache_config cache_implementation max_cache_len prefill_chunk_size low_memory
    compile_config disable_compile continuous_batching_config
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    use_mtp speculation_type prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_early_exit assistant_lookbehind
"""


class Generation(msgspec.Struct, frozen=True):
    """What a checkpoint asks for. But for the first two, the attributes are transformers' fields.

    Attributes:
        fields: All that the file states, with the fields of one family, such as Whisper's.
        settings: The lowest layer of settings.
    """

    fields: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    max_length: int | None = None
    min_length: int = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None
    bad_words_ids: list[list[int]] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    sequence_bias: list[tuple[tuple[int, ...], float]] = []
    exponential_decay_length_penalty: tuple[int, float] | None = None
    encoder_repetition_penalty: float | None = None
    encoder_no_repeat_ngram_size: int = 0
    renormalize_logits: bool = False

    def before_penalties(self, inputs: Sequence[Sequence[int]] | None) -> list[Any]:
        """Returns the processors that come first. `inputs` are the sources or prompts, if ids."""
        chain = []
        if self.sequence_bias:
            chain.append(processors.sequence_bias(dict(self.sequence_bias)))
        if self.encoder_repetition_penalty is not None and inputs:
            chain.append(sequences.favour_input(inputs, self.encoder_repetition_penalty))
        return chain

    def after_penalties(
        self, inputs: Sequence[Sequence[int]] | None, eos_ids: Sequence[int], vocab_size: int
    ) -> list[Any]:
        """Returns the other processors, in transformers' order."""
        chain = []
        if self.encoder_no_repeat_ngram_size and inputs:
            chain.append(sequences.no_input_ngram(inputs, self.encoder_no_repeat_ngram_size))
        if banned := [ids for ids in self.bad_words_ids if len(ids) != 1 or ids[0] not in eos_ids]:
            chain.append(processors.suppress_sequences(banned))
        if self.forced_eos_token_id is not None:
            chain.append(processors.force_last_token(self.forced_eos_token_id))
        if self.exponential_decay_length_penalty is not None:
            chain.append(processors.favour_ending(*self.exponential_decay_length_penalty))
        for ids, at_start in [(self.suppress_tokens, False), (self.begin_suppress_tokens, True)]:
            if real := [token for token in ids if 0 <= token < vocab_size]:
                chain.append(processors.suppress_tokens(real, at_start=at_start))
        return chain


def read(checkpoint: Checkpoint, applies: bool = True) -> Generation:
    """Reads generation_config.json or, without one, config.json. `applies` is the setting."""
    kind = library.transformers().GenerationConfig
    filename = "generation_config.json" if checkpoint.has("generation_config.json") else None
    stated = checkpoint.json(filename or "config.json")
    if not applies:
        return Generation(stated)
    try:
        with library.quiet(kind.__module__):  # It warns of fields that its strategy does not use.
            config = kind.from_dict(dict(stated)) if filename else kind.from_model_config(stated)
        fields = {
            name: value
            for name in vars(kind())
            if (value := getattr(config, name)) not in (None, _DOES_NOTHING.get(name))
            and not name.startswith("_")
        }
        _refuse_the_rest(fields)
        return msgspec.convert(fields | {"fields": stated, "settings": _layer(fields)}, Generation)
    except (ValueError, TypeError) as error:
        raise CheckpointError(
            f"{filename or 'config.json'} of {checkpoint.name!r}: {str(error).rstrip('.')}. To "
            "decode without the checkpoint's settings, turn generation_config off."
        ) from None


def _refuse_the_rest(fields: dict[str, Any]) -> None:
    known = {"do_sample", *_NOT_OURS.split(), *Generation.__struct_fields__}
    refused = fields.keys() - known - SETTINGS.keys() - FROM_TRANSFORMERS.keys()
    if fields.get("cache_implementation") == "quantized":
        refused.add("cache_implementation")
    if refused:
        raise ValueError(f"{', '.join(sorted(refused))} would change the output, and is not done")


def _layer(fields: dict[str, Any]) -> Values:
    strategy = "beam"
    if fields.get("do_sample"):
        strategy = "beam-sample" if fields.get("num_beams", 1) > 1 else "sample"
    renamed = {FROM_TRANSFORMERS.get(name, name): value for name, value in fields.items()}
    used = {
        name: value
        for name, value in ({"top_k": _USUAL_TOP_K} | renamed).items()
        if name in SETTINGS and layers.applies(name, strategy)
    }
    return layers.checked(used) | {"strategy": strategy}
