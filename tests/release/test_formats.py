"""Files that users wrote for an earlier release."""

from pathlib import Path

from tests.server.test_configuration import settings_of
from tokometer.settings import AccessSettings, EngineSettings, ModelSettings, Settings

FORMATS = Path(__file__).parent / "formats"


def test_the_short_forms_of_version_1():
    own = ModelSettings(aliases=("chat",), chat_template=FORMATS / "chat.jinja")
    settings = settings_of("--config", FORMATS / "config-1-short.toml")
    assert (settings.models, settings.per_model) == (("owner/repo",), {"owner/repo": own})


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
