"""The `jaxbeam` command's arguments. JAX is imported only once they are read."""

import contextlib
import gc
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click

import jaxbeam
from jaxbeam.core.display import visible
from jaxbeam.text import layers, settings
from jaxbeam.text.invocation import Invocation


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    for name, setting in reversed(settings.SETTINGS.items()):
        flag, kind, text = name.replace("_", "-"), setting.kind, setting.help
        if setting.default:
            text += f" [default: {setting.default}]"
        if kind is bool:
            option = click.option(f"--{flag}/--no-{flag}", default=None, help=text)
        elif kind is list:
            option = click.option(f"--{flag}", multiple=True, help=f"{text} Repeatable.")
        else:
            option = click.option(
                f"--{flag}", type=click.Choice(kind) if isinstance(kind, tuple) else kind, help=text
            )
        command = option(command)
    return command


@contextlib.contextmanager
def _kept_for_good() -> Iterator[None]:
    """Spares the garbage collector all that the block makes, which saves half a second."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


class _Command(click.Command):
    """Answers another decoder's flag with ours."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if ours := settings.OTHER_NAMES.get(error.option_name.lstrip("-").replace("-", "_")):
                flags = ["--" + ours.replace("_", "-")]
                raise click.NoSuchOption(error.option_name, possibilities=flags, ctx=ctx) from None
            raise


@click.command(
    cls=_Command, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.argument("texts", nargs=-1)
@click.option(
    "--input",
    "path",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
    help="A UTF-8 file with one input per line.",
)
@click.option(
    "--input-format",
    type=click.Choice(["text", "jsonl"]),
    help=(
        'With jsonl, each input is an object: "text" or "messages", settings of its own, and '
        'perhaps "candidates" to rank. [default: jsonl for a .jsonl file, otherwise text]'
    ),
)
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False),
    help="A TOML file of settings, which flags override.",
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "jsonl", "srt", "vtt"]),
    help=(
        "jsonl writes each input's hypotheses and scores; srt and vtt are subtitles, for speech. "
        "[default: text, or jsonl for --num-decodes above 1]"
    ),
)
@click.option("--jsonl", is_flag=True, help="Short for --format jsonl.")
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False),
    help="For speech: write each recording's output to a file of its name in this folder.",
)
@click.option("--stream", is_flag=True, help="Write text as soon as it is certain.")
@_with_settings
@click.version_option(jaxbeam.__version__, prog_name="jaxbeam")
def command(
    texts: tuple[str, ...],
    path: str | None,
    input_format: str | None,
    config: str | None,
    output_format: str | None,
    jsonl: bool,
    output_dir: str | None,
    stream: bool,
    **flags: Any,
) -> None:
    """Decodes each of TEXTS, or each line of --input or of standard input, to a line of output.

    With a Whisper model, TEXTS are audio files.
    """
    if texts and path:
        raise click.UsageError("Give TEXTS or --input, not both.")
    if not texts and path in (None, "-") and sys.stdin is None:
        raise ValueError("Standard input is closed, so give TEXTS or --input FILE.")
    if not texts and not path and sys.stdin.isatty():
        raise click.UsageError("Give TEXTS, --input FILE, or --input - to type lines.")
    overrides = {name: value for name, value in flags.items() if value not in (None, ())}
    values = layers.resolve(layers.read_config(config) if config else {}, layers.checked(overrides))
    if jsonl and output_format not in (None, "jsonl"):
        raise click.UsageError(f"--jsonl cannot go with --format {output_format}.")
    is_list = jsonl or (values["num_decodes"] or 1) > 1
    invocation = Invocation(
        texts,
        path,
        input_format or ("jsonl" if (path or "").lower().endswith(".jsonl") else "text"),
        output_format or ("jsonl" if is_list else "text"),
        stream,
        output_dir,
    )
    if stream and invocation.format == "jsonl":
        raise click.UsageError(
            "--stream writes the best text alone, and cannot go with JSON or --num-decodes."
        )

    with _kept_for_good():
        from jaxbeam.text import compile_cache, job

        compile_cache.keep_programs()
        pipeline = jaxbeam.Pipeline.load(config=config, **overrides)
    if type(pipeline) is jaxbeam.Pipeline:
        sys.exit(job.Job(pipeline, invocation).run())

    from jaxbeam.speech.job import Job

    sys.exit(Job(pipeline, invocation).run())  # type: ignore[arg-type]


def main() -> None:
    """Runs the command. Every line is flushed as it is written, so signals can simply end it."""
    for name in ("SIGINT", "SIGPIPE"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    if sys.stdout is None:
        sys.exit("jaxbeam: Standard output is closed.")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"jaxbeam: {visible(str(message))}\n"
    try:
        command()
    except (ValueError, TypeError, OSError) as error:
        sys.exit(f"jaxbeam: {visible(str(error))}")
