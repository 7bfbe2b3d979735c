"""Files that users wrote or stored with an earlier release."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.server.test_configuration import settings_of
from tests.support.history import entries_of, past, report_of, select
from tokometer.settings import AccessSettings, EngineSettings, ModelSettings, Settings
from tokometer_exporter.history.database import reading
from tokometer_exporter.history.entries import find_entry
from tokometer_exporter.history.retention import Retention
from tokometer_exporter.history.schema import MIGRATIONS

FORMATS = Path(__file__).parent / "formats"
SUMS = ("totals", "samples")


def test_the_short_forms_of_version_1():
    own = ModelSettings(aliases=("chat",), chat_template=FORMATS / "chat.jinja")
    settings = settings_of("--config", FORMATS / "config-1-short.toml")
    assert (settings.models, settings.per_model) == (("owner/repo",), {"owner/repo": own})


def test_the_history_keys_of_version_1():
    settings = settings_of("--config", FORMATS / "config-1-history.toml")
    assert settings.history == str(FORMATS / "state/history.db")
    assert (settings.history_days, settings.history_size) == (30, 200 * 10**6)


def test_a_config_file_of_version_1():
    first = ModelSettings(
        aliases=("chat", "gpt-4o"),
        chat_template=FORMATS / "templates/chat.jinja",
        sampling={"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
        | {"presence_penalty": 1.5, "frequency_penalty": -0.5},
        engine={"quantize": None, "context": 32768, "kv_cache_tokens": 65536, "speculate": "ngram"},
    )
    assert settings_of("--config", FORMATS / "config-1.toml") == Settings(
        models=("owner/repo:Q4_K_M", "./coder.gguf"),
        per_model={"owner/repo:Q4_K_M": first, "./coder.gguf": ModelSettings(path=FORMATS / "coder.gguf")},
        host="::1",
        port=8011,
        memory=12 * 10**9,
        idle_unload=300,
        replicas=(1, 3),
        ray_address="auto",
        log_format="json",
        slo_ttft=2,
        slo_token_gap=0.05,
        max_queue=9,
        max_body_bytes=1_000_000,
        max_total_body_bytes=5_000_000,
        max_reply_tokens=2048,
        max_stored_bytes=0,
        heartbeat=4,
        client_timeout=20,
        shutdown_timeout=8,
        share_prefix_cache=True,
        engine=EngineSettings(
            device="cpu",
            cuda_graphs=False,
            quantize="int8",
            quantize_cache=str(FORMATS / "cache"),
            speculate="off",
            threads=3,
            instruction_set="portable",
            context=4096,
            kv_cache_tokens=8192,
            max_batch=7,
            prefill_chunk=96,
            step_timeout=45.5,
        ),
        access=AccessSettings(
            api_key="first key",
            api_key_file=FORMATS / "keys.txt",
            monitoring_token="second key",
            allow_origin=("https://chat.example", "http://localhost:3000"),
            allow_host=("llm.example",),
        ),
    )


def test_a_new_history_has_the_tables_of_the_newest_sample(tmp_path):
    sample = Path(shutil.copy(FORMATS / f"history-{len(MIGRATIONS)}.db", tmp_path))
    with past(tmp_path / "new.db"):
        tables = "SELECT sql FROM sqlite_master ORDER BY name"
        assert select(tmp_path / "new.db", tables) == select(sample, tables)


@pytest.mark.parametrize("served", [False, True], ids=["as it is", "after a server has written it"])
def test_a_history_of_version_1(tmp_path, served):
    path = Path(shutil.copy(FORMATS / "history-1.db", tmp_path))
    if served:
        with past(path, models=["later"], retention=Retention(days=10**5)) as server:
            server.serve(model="later")

    first, *_, aborted, refused = entries = entries_of(path, model="m", order="oldest")
    assert len(entries) == 13
    expected = {"time": 1790000000.3, "key": "ann", "client": "codex", "decode_tokens": 10, "mean_batch": 1}
    assert expected.items() <= first.items()
    assert (aborted["outcome"], aborted["causes"]["others_prefill"]) == ("aborted", 0.6)
    assert {
        "status": 429,
        "code": "queue_full",
        "param": "messages",
        "replica": "r1",
    }.items() <= refused.items()
    with reading(path) as connection:
        assert find_entry(connection, "mine").id == find_entry(connection, "ab" * 16).id == aborted["id"]

    found = report_of(path, by="setup", model="m")
    rows = [(row["threads"], row["requests"], row["completion_tokens"]) for row in found["rows"]]
    assert rows == [(2, 5, 55), (1, 7, 61)]
    assert [each["change"] for each in found["comparisons"]] == pytest.approx([-0.5, -0.5])
    assert found["capacity"][0]["users"] > 0
    hourly = "SELECT sum(completion_tokens) FROM samples WHERE width = 3600 AND model = 'm'"
    assert select(path, hourly) == [(116,)]
    assert select(path, "SELECT started_at FROM servers WHERE model = 'm' ORDER BY 1") == [
        (1790000000,),
        (1790002000,),
    ]


def test_the_speeds_of_version_1_survive_its_migration(tmp_path):
    path = Path(shutil.copy(FORMATS / "history-1.db", tmp_path))
    computed = "sum(prompt_tokens - cached_prompt_tokens - late_prompt_tokens)"
    with closing(sqlite3.connect(path)) as stored:
        before = [stored.execute(f"SELECT count(*), {computed} FROM {table}").fetchone() for table in SUMS]
    assert [select(path, f"SELECT count(*), sum(prefill_tokens) FROM {table}")[0] for table in SUMS] == before
    assert all(tokens for _, tokens in before)


def test_a_history_of_version_2(tmp_path):
    path = Path(shutil.copy(FORMATS / "history-2.db", tmp_path))
    own, proxied = entries_of(path, order="oldest")
    assert (own["prefill_tokens"], own["cached_prompt_tokens"], "engine" in own) == (100, 0, False)
    assert {"engine": "ollama", "timed_by": "engine", "decode_tps": 40}.items() <= proxied.items()
    assert not proxied.keys() & {"cached_prompt_tokens", "prefill_tps", "queue_seconds"}
    with reading(path) as connection:
        assert find_entry(connection, "chatcmpl-956").id == proxied["id"]

    names = ("model", "requests", "prompt_tokens", "cached_prompt_tokens", "prefill_tps", "decode_tps")
    assert [tuple(row[name] for name in names) for row in report_of(path)["rows"]] == [
        ("m", 1, 100, 0, pytest.approx(1000), pytest.approx(50)),
        ("polled", None, None, None, 80, None),
        ("proxied", 1, 15, None, None, 40),
    ]


@pytest.mark.parametrize("version", [1, 2])
def test_a_history_from_before_images_keeps_every_value_and_takes_new_requests(tmp_path, version):
    path = Path(shutil.copy(FORMATS / f"history-{version}.db", tmp_path))
    before = {}
    with closing(sqlite3.connect(path)) as stored:
        for table in ("requests", "totals"):
            columns = ", ".join(column for _, column, *_ in stored.execute(f"PRAGMA table_info({table})"))
            statement = f"SELECT {columns} FROM {table} WHERE model != 'later'"
            before[statement] = stored.execute(statement).fetchall()
    with past(path, models=["later"], retention=Retention(days=10**5)) as server:
        server.serve(model="later")

    assert {statement: select(path, statement) for statement in before} == before
    oldest = entries_of(path, model="m", order="oldest")[0]
    assert (oldest["causes"]["own_images"], "expects_output" in oldest) == (0, False)
    assert len(entries_of(path, model="later")) == 1


def test_a_history_of_version_3(tmp_path):
    path = Path(shutil.copy(FORMATS / "history-3.db", tmp_path))
    picture, stream, embedding = entries_of(path, order="oldest")
    assert (picture["causes"]["own_images"], stream["causes"]["others_images"]) == (2, 2)
    assert (embedding["expects_output"], embedding["prompt_tokens"]) == (False, 5120)
    assert select(path, "SELECT sum(cause_own_images), sum(cause_others_images) FROM totals") == [(2, 2)]
    [row] = report_of(path)["rows"]
    assert (row["requests"], row["objectives_met"], row["mean_ttft_seconds"]) == (3, 0.5, 2)
