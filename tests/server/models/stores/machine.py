"""A user's machine in a temporary folder: a home with the three stores, and the command line."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gguf import GGUFWriter

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}


def gguf_bytes(name="model", architecture="llama", **keys):
    """A header with no tensors. Files differ by their `name`, as the Hub cache keeps equal ones only once."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        writer = GGUFWriter(path, architecture)
        writer.add_name(ascii(name))
        for key, value in keys.items():
            (writer.add_string if isinstance(value, str) else writer.add_uint32)(key, value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return path.read_bytes()


def gguf_files(*names):
    return {name: gguf_bytes(name) for name in names}


def checkpoint_files(shards=1, **config):
    files = {
        "config.json": json.dumps(CONFIG | config).encode(),
        "tokenizer.json": b'{"model": {}}',
        "tokenizer_config.json": b"{}",
    }
    if shards == 1:
        return files | {"model.safetensors": b"weights"}
    names = [f"model-{number:05}-of-{shards:05}.safetensors" for number in range(1, shards + 1)]
    index = json.dumps({"weight_map": {f"tensor of {name}": name for name in names}}).encode()
    return files | {"model.safetensors.index.json": index} | {name: name.encode() for name in names}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def fingerprint(folder):
    """It changes if anything in the folder is made, written or removed."""
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in [folder, *folder.rglob("*")]}


class Machine:
    def __init__(self, home, hub):
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.ollama = home / ".ollama/models"
        self.lm_studio = home / ".lmstudio/models"
        self.env = {
            "HOME": str(home),
            "HF_HOME": str(self.cache.parent),
            "HF_HUB_CACHE": str(self.cache),
            "HF_ENDPOINT": hub.url,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
            "OLLAMA_MODELS": str(self.ollama),
        }

    def start(self, *arguments, env=None, command=("-m", "tokometer"), stderr=subprocess.PIPE):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TOKOMETER_")}
        return subprocess.Popen(
            [sys.executable, *command, *map(str, arguments)],
            env=inherited | self.env | (env or {}),
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            errors="surrogateescape",
        )

    def run(self, *arguments, **options):
        with self.start(*arguments, **options) as process:
            stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def pull(self, *names, **options):
        """The path of each."""
        result = self.run("pull", *names, **options)
        assert result.returncode == 0, result.stderr
        return [Path(line) for line in result.stdout.splitlines()]

    def refusals(self, *names, **options):
        """The one line for each."""
        result = self.run("pull", *names, **options)
        lines = [line for line in result.stderr.splitlines() if not line.startswith("Downloading")]
        assert (result.returncode, result.stdout, len(lines)) == (1, "", len(names)), result.stderr
        return [line.removeprefix("Error: ") for line in lines]

    def add_to_cache(self, repo, files, commit="a" * 40, branch="main"):
        """As llama.cpp and older clients leave it: links to blobs, and no list of the repository's files."""
        folder = self.cache / f"models--{repo.replace('/', '--')}"
        snapshot = folder / "snapshots" / commit
        for name, content in files.items():
            blob = f"blobs/{hashlib.sha256(content).hexdigest()}"
            write_files(folder, {blob: content, f"refs/{branch}": commit.encode()})
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / name).symlink_to(folder / blob)
        return snapshot

    def manifest(self, name):
        """`name` is MODEL/TAG, with a namespace and a host before it if they are not the usual ones."""
        parts = name.split("/")
        return self.ollama.joinpath("manifests", *["registry.ollama.ai", "library"][: 4 - len(parts)], *parts)

    def add_to_ollama(self, name, model, **other_layers):
        """Returns the blob of the `model`."""
        layers = {"model": model} | other_layers if model else other_layers
        manifest = {
            "schemaVersion": 2,
            "config": self._add_blob(
                "application/vnd.docker.container.image.v1+json", b'{"file_type":"Q4_0"}'
            ),
            "layers": [
                self._add_blob(f"application/vnd.ollama.image.{kind}", content)
                for kind, content in layers.items()
            ],
        }
        path = self.manifest(name)
        write_files(path.parent, {path.name: json.dumps(manifest).encode()})
        return self.ollama / "blobs" / f"sha256-{hashlib.sha256(model).hexdigest()}"

    def _add_blob(self, media_type, content):
        digest = hashlib.sha256(content).hexdigest()
        write_files(self.ollama, {f"blobs/sha256-{digest}": content})
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)}
