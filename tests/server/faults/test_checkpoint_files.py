"""A checkpoint's slips, on real processes. tests/server/models/test_checkpoint.py has the other cases."""

import shutil

import pytest

from tests.support.devices import ON_CPU
from tests.support.server import serving, starting


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def test_a_top_k_that_is_written_as_a_float_samples_as_the_integer_does(folder):
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 50.0}')
    with serving(folder, env=ON_CPU) as server:
        engine = server.engine

        def sample(**options):
            reply = server.complete(temperature=5, seed=1, max_tokens=30, ignore_eos=True, **options)
            return reply.raise_for_status().json()["choices"][0]["text"]

        assert sample() == sample(top_k=50) != sample(top_k=200)
        assert server.engine == engine


def test_a_template_with_a_syntax_error_stops_the_start(folder):
    template = folder / "chat_template.jinja"
    template.write_text("{% for m in messages %}\n{{ m.content }\n{% endfor %}")
    with starting(folder) as server:
        assert server.wait() == 1
        [line] = [line for line in server.log if "Listening on" not in line]
    assert line.endswith(
        f"Cannot start: {template} has a syntax error in line 2: unexpected '}}'. "
        "Correct the template, or remove it to serve completions only"
    )
