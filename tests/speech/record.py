"""Records whisper-tiny's beam search in transformers, where that has torch and PyAV:

python -m tests.speech.record
"""

import json
import pathlib

CASES = {
    "english": {"language": "en"},
    "detected": {},
    "timestamps": {"language": "en", "timestamps": True},
    "prompted": {"language": "en", "initial_prompt": "Katherine's trip to the harbour."},
    "as german, translated": {"language": "de", "task": "translate"},
}
FILE = pathlib.Path(__file__).parents[1] / "data/whisper.json"

if __name__ == "__main__":
    import transformers

    from tests.speech import story

    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    features = processor(story.samples(0, 2), sampling_rate=story.RATE, return_tensors="pt")
    recorded = {}
    for name, settings in CASES.items():
        prompt = settings.get("initial_prompt")
        recorded[name] = model.generate(
            features.input_features,
            num_beams=4,
            language=settings.get("language"),
            task=settings.get("task", "transcribe"),
            return_timestamps=settings.get("timestamps", False),
            prompt_ids=prompt and processor.get_prompt_ids(prompt, return_tensors="pt"),
        )[0].tolist()
    FILE.write_text(json.dumps(recorded) + "\n")
