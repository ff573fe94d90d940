"""Loading by name, through the hub's own client, from a small server that stands in for the hub."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub
import pytest
from huggingface_hub import constants

import jaxbeam as jb
from jaxbeam.models import Checkpoint, CheckpointError
from tests import tiny

NAME = "someone/model"

pytestmark = pytest.mark.skipif(
    not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="needs a recent hub client"
)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        hub.requests.append(path)
        if NAME not in path:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        parts = path.partition(NAME)[2].split("/", 3)[1:] or ["revision", "main"]
        action, revision, *filename = map(urllib.parse.unquote, parts)
        known = {x: branch for branch in hub.branches for x in (branch, digest(branch.encode()))}
        if revision not in known:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit = digest(known[revision].encode())
        files = {x.name: x.read_bytes() for x in hub.branches[known[revision]].iterdir()}
        if action != "resolve":
            tree = [
                {"type": "file", "path": x, "size": len(y), "oid": digest(y)}
                for x, y in files.items()
            ]
            content = tree if action == "tree" else {"id": NAME, "sha": commit}
            return self.reply(200, {}, json.dumps(content).encode())
        if hub.is_gated:
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if (content := files.get(filename[0])) is None:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": digest(content)}, content)

    do_HEAD = do_GET

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.branches, server.is_gated = [], {}, False
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()

    def publish(kind, branch="main", **changes):
        server.branches[branch] = tiny.write(tmp_path / digest(branch.encode()), kind, **changes)
        return server.branches[branch]

    server.publish = publish
    server.sent_weights = lambda: any(x.endswith((".safetensors", ".bin")) for x in server.requests)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def test_every_tokenizer_file_comes_before_any_weights(hub):
    folder = hub.publish("marian")
    wanted = {"source.spm", "target.spm", "vocab.json", "spiece.model", "chat_template.jinja"}
    for name in (*wanted, "pytorch_model.bin", "modeling.py"):
        (folder / name).write_text(name)
    names = {path.name for path in Checkpoint(NAME).folder.iterdir()}
    assert names == wanted | {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert not hub.sent_weights()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "model_type='bert'"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"num_hidden_layers": 1}, "more layers"),
        ({"num_hidden_layers": 3}, "lacks the tensor"),
    ],
)
def test_a_refusal_comes_before_the_weights_download(hub, changes, message):
    hub.publish("llama", **changes)
    with pytest.raises(CheckpointError, match=message):
        jb.models.load(NAME)
    assert not hub.sent_weights()


@pytest.mark.parametrize("kind", ["gpt2", "llama"], ids=["one-file", "sharded"])
def test_a_second_load_does_not_ask_the_hub(hub, kind):
    hub.publish(kind)
    first = jb.models.load(NAME)
    assert hub.sent_weights()
    hub.requests.clear()
    assert jb.models.load(NAME).traits == first.traits
    assert hub.requests == []


def test_a_gated_checkpoint_or_a_wrong_name_says_what_to_do(hub):
    hub.publish("gpt2")
    with pytest.raises(CheckpointError, match=r"check the name.*private"):
        jb.models.load("someone/else")
    with pytest.raises(CheckpointError, match="no revision 'v2'"):
        jb.models.load(NAME, revision="v2")
    hub.is_gated = True
    with pytest.raises(CheckpointError, match=r"gated.*hf auth login"):
        jb.models.load(NAME)


def test_weights_that_are_only_in_a_pull_request(hub):
    folder = hub.publish("marian")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.publish("marian", "refs/pr/4", eos_token_id=9)
    with pytest.raises(CheckpointError, match='revision="refs/pr/N"'):
        jb.models.load(NAME)
    assert not hub.sent_weights()
    assert jb.models.load(NAME, revision="refs/pr/4").traits.eos_id == (9,)


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_half_cached_checkpoint_keeps_its_eos_ids(hub, monkeypatch, is_listed):
    (hub.publish("gpt2") / "generation_config.json").write_text('{"eos_token_id": [1, 7]}')
    cached = ["config.json", "tokenizer.json", "model.safetensors"]
    if is_listed:
        huggingface_hub.snapshot_download(NAME, allow_patterns=cached)
    for filename in cached:
        huggingface_hub.hf_hub_download(NAME, filename)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(CheckpointError, match="partly cached"):
            jb.models.load(NAME)
    assert jb.models.load(NAME).traits.eos_id == (1, 7)


def test_what_transformers_has_cached_loads_offline(hub, monkeypatch):
    hub.publish("gpt2")
    for filename in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, filename)
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download(NAME, "generation_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert jb.models.load(NAME).traits.eos_id == (tiny.EOS,)
