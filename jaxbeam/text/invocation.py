"""What the command was asked to read and write, apart from its settings."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Invocation:
    """The command's arguments.

    Attributes:
        texts: The inputs that were given as arguments.
        path: The file of inputs, with None or "-" for standard input.
        input_format: "text" or "jsonl".
        format: That of the output: "text", "jsonl", "srt" or "vtt".
        stream: Write text as soon as it is certain.
        output_dir: For speech, the folder that gets a file for each recording.
    """

    texts: tuple[str, ...]
    path: str | None
    input_format: str
    format: str
    stream: bool
    output_dir: str | None = None
