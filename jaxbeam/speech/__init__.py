"""From audio to text, with Whisper."""
