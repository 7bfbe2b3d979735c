"""--config, --alias and --chat-template."""

import re

import click
import pytest

from tests.server.test_startup import refusal
from tests.support.checkpoints import random_model, save, save_scripted
from tests.support.devices import ON_CPU
from tests.support.gguf import as_gguf
from tests.support.server import serving
from tokometer.configuration import server_settings
from tokometer.options import serve_parameters

TWO_MODELS = """
context = 100
quantize = "int8"

[[models]]
name = "a/one"
aliases = ["uno"]
context = 200

[[models]]
name = "a/two"
quantize = "none"
"""


def settings_of(*arguments):
    command = click.Command("serve", params=serve_parameters())
    return server_settings(command.make_context("serve", list(map(str, arguments))))


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "tokometer.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def engine_values(settings, name):
    return [getattr(settings.engine_of(model), name) for model in settings.models]


def test_a_model_overrules_the_server_and_a_flag_or_a_variable_overrules_both(config, monkeypatch):
    path = config(TWO_MODELS)
    settings = settings_of("--config", path)
    assert engine_values(settings, "context") == [200, 100]
    assert engine_values(settings, "quantize") == ["int8", None]
    monkeypatch.setenv("TOKOMETER_CONTEXT", "300")
    settings = settings_of("--config", path, "--quantize", "none")
    assert engine_values(settings, "context") == [300, 300]
    assert engine_values(settings, "quantize") == [None, None]


def test_models_on_the_command_line_replace_the_list_and_keep_their_settings(config):
    settings = settings_of("--config", config(TWO_MODELS), "b/other", "a/one")
    assert settings.models == ("b/other", "a/one")
    assert engine_values(settings, "context") == [100, 200]


def test_a_path_on_the_command_line_starts_from_the_current_folder(config, tmp_path, monkeypatch):
    path = config('[[models]]\nname = "./a.gguf"\ncontext = 9')
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    settings = settings_of("--config", path, "./a.gguf", "../a.gguf")
    assert [settings.of(name).path for name in settings.models] == [None, None]
    assert engine_values(settings, "context") == [None, 9]


def test_a_file_may_hold_nothing_or_only_names(config):
    assert settings_of("--config", config("")) == settings_of()
    assert settings_of("--config", config('models = ["a/one", "a/two"]')).models == ("a/one", "a/two")


def test_a_path_may_hold_any_script(config, tmp_path):
    name = "モデル\u3000👩\u200d💻.gguf"
    assert settings_of("--config", config(f'models = "./{name}"')).of(f"./{name}").path == tmp_path / name


def test_a_file_from_a_windows_editor(config):
    expected = settings_of("--config", config(TWO_MODELS))
    assert settings_of("--config", config("\ufeff" + TWO_MODELS.replace("\n", "\r\n"))) == expected


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("port = 1\nhost = localhost", "not valid TOML: Invalid value (at line 2, column 8)"),
        ("port = 1\nport = 2\n", "(at line 2"),
        ("port = 1".encode("utf-16"), "not UTF-8 text (at line 1)"),
        ("# cafe\n# ol\xe9".encode("latin-1"), "not UTF-8 text (at line 2)"),
        ("#" * 2**20 + "\n", "larger than 1 MiB"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("version = 2\nnew-key = 1", "version: this release reads version 1, and the file has 2"),
        ("quantise = 'int4'", "quantise: there is no such key; did you mean quantize?"),
        ("aliases = 'a'", "aliases: there is no such key"),
        ("sampling.top-k = 1", "a model's keys go under [[models]]"),
        ("temperature = 1", "write sampling.temperature under a model's [[models]]"),
        ("[[models]]\nname = 'a'\ntop-p = 1", "write sampling.top-p under a model's [[models]]"),
        ("models = []", "models: the list is empty"),
        ("models = ['a', 'b']\nalias = 'c'", "tokometer.toml: alias: with several models, set it under"),
        ("idle-unload = '10m'", "idle-unload: '10m' is not a valid number of seconds"),
        ("[server]\nport = 1", "server: there is no such key"),
        ("config = 'other.toml'", "config: there is no such key"),
        ("max-batch = 1\nmax_batch = 2", "max_batch: it is there twice"),
        ("port = 70000", "port: 70000 is not in the range"),
        ("port = true", "port: 'True' is not a valid integer"),
        ("threads = 1.5", "threads: '1.5' is not a valid integer"),
        ("heartbeat = nan", "heartbeat: nan is not a number"),
        ("quantize = 'q4'", "quantize: 'q4' is not one of"),
        ("memory = 12", "memory: "),
        ("cuda-graphs = 'no'", "cuda-graphs: should be true or false"),
        ("api-key = ''", "api-key: should be text in quotes"),
        ('api-key-file = "keys\\new"', "api-key-file: should be text in quotes"),
        ("api-key = 12345", "api-key: should be text in quotes"),
        ("[models]\nname = 'a'", "start each model with [[models]]"),
        ("[[models]]\ncontext = 9", "models[1].name: it is missing"),
        ("[[models]]\nname = 'a'\n[[models]]\nname = 'a'", "models[2].name: a is there twice"),
        ("[[models]]\nname = 'a'\nport = 1", "The server's options go above the first [[models]]"),
        ("[[models]]\nname = 'a'\ncontext = 0", "models[1].context: 0 is not in the range"),
        ("[[models]]\nname = 'a'\nsampling = 1", "models[1].sampling: should be a table"),
        ("[[models]]\nname = 'a'\nsampling.top_p = 2", "models[1].sampling.top_p: "),
        ("[[models]]\nname = 'a'\nsampling.temp = 1", "models[1].sampling.temp: there is no such key"),
        (
            "models = ['a', {name = 'b', aliases = 'a:latest'}]",
            "toml: aliases: a:latest of b already means a",
        ),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_mistake_names_its_line_or_key(config, content, said):
    with pytest.raises(click.ClickException, match=re.escape(said)) as raised:
        settings_of("--config", config(content))
    assert "\n" not in raised.value.message
    assert "12345" not in raised.value.message  # it may be a secret


def test_a_file_that_is_not_there(tmp_path):
    with pytest.raises(click.ClickException, match=r"cannot read .*none\.toml: No such file"):
        settings_of("--config", tmp_path / "none.toml")


@pytest.mark.parametrize("flag", ["--alias", "--chat-template", "--draft"])
def test_flags_for_one_model_are_refused_with_several(flag):
    with pytest.raises(click.ClickException, match="are for one model"):
        settings_of("a/one", "a/two", flag, "x")


def test_a_draft_model_is_found_beside_the_file_and_a_flag_overrules_it(config, tmp_path):
    for content in ('draft = "./small"\nmodels = ["a/one"]', '[[models]]\nname = "a/one"\ndraft = "./small"'):
        assert settings_of("--config", config(content)).of("a/one").draft == str(tmp_path / "small")
        assert settings_of("--config", config(content), "--draft", "a/tiny").of("a/one").draft == "a/tiny"


def test_a_server_runs_from_a_file_in_another_folder(config, tmp_path):
    save_scripted(tmp_path / "cat", ["\n", "Miaow", "<|end|>"])
    as_gguf(random_model()).save(tmp_path / "random.gguf")
    (tmp_path / "plain.jinja").write_text("\ufeff{{ messages[-1].content }}\r\n\r\n")
    path = config(
        """
        [[models]]
        name = "cat"
        aliases = ["gpt-4o", "pet:latest"]
        chat-template = "plain.jinja"
        quantize = "int8"
        context = 64

        [[models]]
        name = "random.gguf"
        sampling = { temperature = 0, repetition-penalty = 0.5 }
        """
    )
    with serving("--config", path, env=ON_CPU) as server:
        listed = {
            entry["id"]: entry["max_model_len"] for entry in server.http.get("/v1/models").json()["data"]
        }
        assert listed == {"cat": 64, "gpt-4o": 64, "pet:latest": 64, "random.gguf": 512}

        reply = server.chat("Hi", model="gpt-4o").json()
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("gpt-4o", "Miaow")
        assert reply["usage"]["prompt_tokens"] == len("Hi\n")
        assert server.done(reply["id"])["model"] == "cat"
        assert server.chat(model="pet").json()["model"] == "pet:latest"
        assert server.chat(model="dog").status_code == 404

        def text(**sampling):
            response = server.post(
                "/v1/completions", model="random.gguf", prompt="Hi", max_tokens=40, **sampling
            )
            return response.json()["choices"][0]["text"]

        assert text() == text(temperature=0, repetition_penalty=0.5) != text(repetition_penalty=1)
        assert list(server.stats()["models"]) == ["cat", "random.gguf"]
        assert ["int8 weights" in line for line in server.lines("Loaded")] == [True, False]


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (None, "cannot read the chat template"),
        ("Hello\n{% for %}", "has a syntax error in line 2"),
        ("{{ .Prompt }}", "Give a Jinja template"),  # Ollama's
        ("chatml", "leaves the user's text out of the prompt"),
    ],
)
def test_a_chat_template_that_cannot_work(tmp_path, template, said):
    path = tmp_path / "chat.jinja"
    if template:
        path.write_text(template)
    assert said in refusal(save(random_model(), tmp_path / "model"), "--chat-template", path)
