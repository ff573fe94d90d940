"""The built-in families, by the `model_type` of their config.json."""

from jaxbeam.models.families import bart, gemma, gpt2, llama, t5, whisper

FAMILIES = {
    "bart": bart.BART,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3_MULTIMODAL,
    "gemma3_text": gemma.GEMMA3,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "m2m_100": bart.M2M100,
    "marian": bart.MARIAN,
    "mbart": bart.MBART,
    "mistral": llama.MISTRAL,
    "mt5": t5.MT5,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "t5": t5.T5,
    "whisper": whisper.WHISPER,
}
