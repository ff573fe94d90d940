import gc
import io
import json
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys
import warnings

import jax
import pytest

import jaxbeam as jb
from jaxbeam.__main__ import main
from jaxbeam.core.display import visible
from jaxbeam.text import lines

COMMAND = [sys.executable, "-m", "jaxbeam"]


@pytest.fixture(scope="module")
def command(checkpoint, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield [*COMMAND, "--model", str(checkpoint("t5")), "--max-new-tokens", "6"]


def run(*arguments, stdin=b""):
    done = subprocess.run(arguments, input=stdin, capture_output=True, timeout=300)
    assert b"Traceback" not in done.stderr
    return done.returncode, done.stdout.decode().split("\n")[:-1], done.stderr.decode()


@pytest.fixture
def run_here(command, monkeypatch, capsys):
    """Like `run` on the command, but in this process, where programs are compiled already."""

    def run_here(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxbeam", *map(str, [*command[3:], *arguments])])
        monkeypatch.setattr(jax.config, "update", lambda *setting: None)
        monkeypatch.setattr(gc, "freeze", lambda: None)
        monkeypatch.setattr(signal, "signal", lambda *handler: None)
        monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
        monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
        with pytest.raises(SystemExit) as stop:
            main()
        output, errors = capsys.readouterr()
        return stop.value.code, output.split("\n")[:-1], errors

    return run_here


def test_output_line_i_belongs_to_input_line_i(run_here, checkpoint, tmp_path):
    (tmp_path / "in.txt").write_bytes("\ufeffone \t\r\n\r\n  \r\ntwo\u2028é".encode())
    status, output, errors = run_here("--task-prefix", "a: ", "--input", tmp_path / "in.txt")
    first, last = jb.Pipeline.load(checkpoint("t5"))(["a: one", "a: two\u2028é"], max_new_tokens=6)
    assert (status, output) == (0, [visible(first[0].text), "", "", visible(last[0].text)])
    assert errors.splitlines() == [
        f"jaxbeam: line {n} was cut at the length limit, --max-new-tokens 6." for n in (1, 4)
    ]


def test_json_lines_and_streaming_escape_control_characters(run_here):
    _, output, _ = run_here("--choices", "a\n\x9b", "--choices", "é", "--num-decodes", "3", "x", "")
    assert "\x9b" not in output[0]
    hypotheses, blank = (json.loads(line)["hypotheses"] for line in output)
    assert (sorted(x["text"] for x in hypotheses), blank) == (["a\n\x9b", "é"], [])
    assert hypotheses[0]["score"] >= hypotheses[1]["score"]
    assert run_here("--choices", "é\n\x1b", "--stream", "x", "", "y")[1] == [
        r"é\n\x1b",
        "",
        r"é\n\x1b",
    ]


@pytest.mark.slow
def test_json_lines_carry_settings_chats_and_candidates(run_here, checkpoint, tmp_path):
    chat = [{"role": "user", "content": "é"}]
    records = [
        {"id": 7, "text": "a", "max-new-tokens": 2.0, "stop": None},
        {"messages": chat},
        {"text": "a", "candidates": ["a long one", "b"]},
        "a",
        {"text": "a", "beam_size": 2},
        {"text": "a", "min_new_tokens": 99},
        {"prompt": "a"},
    ]
    content = "\r\n".join(["\ufeff", *map(json.dumps, records), "{'text': 1}"])
    (tmp_path / "in.jsonl").write_bytes(content.encode())
    status, output, errors = run_here("--input", tmp_path / "in.jsonl", "--format", "jsonl")
    blank, short, answer, ranked, bare, *bad = map(json.loads, output)
    pipe = jb.Pipeline.load(checkpoint("t5"), max_new_tokens=6)
    for line, expected in [
        (short, pipe("a", max_new_tokens=2)),
        (answer, pipe(chat)),
        (bare, pipe("a")),
    ]:
        assert [x["tokens"] for x in line["hypotheses"]] == [x.tokens for x in expected[0]]
    assert (status, blank, short["id"]) == (1, {"hypotheses": []}, 7)
    assert [x["text"] for x in ranked["hypotheses"]] == ["b", "a long one"]
    for number, cause in enumerate(["'num_beams'", "min_new_tokens", '"text"', "Not JSON"], 6):
        assert re.match(f"Line {number}: .*{cause}", bad[number - 6]["error"])
        assert bad[number - 6]["error"] in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "srt"], "--format srt is for speech"),
        (["--task", "translate"], "task is for speech"),
        (["--system", "s"], "turn chat on"),
        (["--beam-size", "2"], "--num-beams"),
    ],
)
def test_a_fault_in_the_flags_is_told_once(run_here, arguments, message):
    status, output, errors = run_here(*arguments, "x", "y")
    assert (output, f"{status}{errors}".count(message)) == ([], 1)


@pytest.mark.slow
def test_a_cut_entry_of_the_compile_cache_heals(command):
    first = run(*command, "x")
    entries = list(pathlib.Path(os.environ["XDG_CACHE_HOME"], "jaxbeam").glob("*-cache"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:20])
    assert run(*command, "x") == first
    assert max(entry.stat().st_size for entry in entries if entry.exists()) > 20


def test_bad_lines_in_a_pipe_are_reported_and_the_rest_are_decoded(command):
    status, output, errors = run(*command, stdin=b"x\n" + b"y" * 600 + b"\n\xe9\nx")
    assert (status, output[1:]) == (1, ["", "", output[0]])
    assert output[0]
    assert "Line 2 has 600 tokens" in errors
    assert "Line 3 is not UTF-8" in errors
    assert all(line.startswith("jaxbeam: ") for line in errors.splitlines())


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_it_answers_each_line_as_it_comes_and_ends_quietly(command, ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdin.write(b"x\n")
        assert process.stdout.readline().endswith(b"\n")
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(b"y\n")
        assert process.wait(60) == -(signal.SIGINT if ending == "interrupt" else signal.SIGPIPE)
        assert b"Traceback" not in process.stderr.read()


def test_a_closed_standard_input_is_named():
    assert run("sh", "-c", f"{shlex.join(COMMAND)} <&-")[::2] == (
        1,
        "jaxbeam: Standard input is closed, so give TEXTS or --input FILE.\n",
    )


def test_help_version_and_config_errors_need_no_jax(tmp_path):
    (tmp_path / "bad.toml").write_text("num_beems = 4")
    for arguments, expected in [
        (["--help"], "Decodes each of TEXTS"),
        (["--version"], jb.__version__),
        (["--config", tmp_path / "bad.toml", "x"], "Did you mean 'num_beams'?"),
    ]:
        _, output, errors = run(sys.executable, "-X", "importtime", *COMMAND[1:], *arguments)
        assert expected in "".join(output) + errors
        assert "jaxlib" not in errors
        assert "transformers" not in errors


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\né".encode("latin-1"), "Line 2 is not UTF-8"),
        ("a".encode("utf-16"), "Line 1 is not UTF-8"),
        ("a".encode("utf-16-le"), "Line 1 is not UTF-8"),
        (b"a\rb\r", "Line 1 holds a lone carriage return"),
    ],
    ids=range(4),
)
def test_files_that_cannot_be_read_are_named(content, message):
    with pytest.raises(ValueError, match=message):
        lines.count(io.BytesIO(content))


def test_a_long_input_is_read_only_a_little_ahead():
    source = iter(range(100_000))
    batches = lines.batches(source)
    first, second = next(batches), next(batches)
    assert first + second == list(range(len(first + second)))
    assert next(source) < 1000


@pytest.mark.download
def test_the_readme_example():
    assert run(*COMMAND, "translate English to German: The house is wonderful.")[:2] == (
        0,
        ["Das Haus ist wunderbar."],
    )
