"""A chat model, an embedder and a reranker on one real server."""

import base64
import math

import numpy as np
import ollama
import openai
import pytest
import torch

from tests.support.apis import error_message
from tests.support.checkpoints import random_model, save
from tests.support.embedders import MINILM, MS_MARCO, framing_tokenizer, random_network, save_embedder
from tests.support.server import engine_paused, on_cpu, serving, wait_for
from tokometer.client.stream import first_model

TEXTS = ["A cat sleeps on the sofa.", "A kitten naps on the couch.", "The bank raised its rates again."]
LONG = "word " * 600
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return str(save(random_model(), tmp_path_factory.mktemp("chat")))


@pytest.fixture(scope="module")
def server(chat_model):
    with serving(chat_model, MINILM, MS_MARCO) as server:
        yield server


@pytest.fixture(scope="module")
def cpu_server(server):
    """On a GPU, a vector's rounding depends on its batch."""
    with on_cpu(server) as twin:
        yield twin


def vectors(server, given, **more):
    response = server.post(EMBEDDINGS, input=given, **more)
    assert response.status_code == 200, response.text
    return np.array([entry["embedding"] for entry in response.json()["data"]])


def scores(server, documents, query="Where does the cat sleep?", **more):
    response = server.post(RERANK, query=query, documents=documents, **more)
    assert response.status_code == 200, response.text
    return {result["index"]: result["relevance_score"] for result in response.json()["results"]}


def test_the_clients_get_the_same_vectors(cpu_server):
    ours = vectors(cpu_server, TEXTS)
    assert ours[0] @ ours[1] > 0.6 > 0.2 > ours[0] @ ours[2]
    with openai.OpenAI(base_url=f"{cpu_server.url}/v1", api_key="none") as client:
        response = client.embeddings.create(model=MINILM, input=TEXTS)
    assert [entry.embedding for entry in response.data] == ours.tolist()
    assert [entry.index for entry in response.data] == [0, 1, 2]
    with ollama.Client(cpu_server.url) as client:
        embedded = client.embed(MINILM, TEXTS)
        np.testing.assert_allclose(embedded.embeddings, ours, atol=1e-6)
        np.testing.assert_allclose(client.embeddings(MINILM, TEXTS[0]).embedding, ours[0], atol=1e-4)
        shown = client.show(MINILM)
    assert embedded.prompt_eval_count == response.usage.prompt_tokens == 9 + 10 + 9
    assert (shown.capabilities, shown.modelinfo["bert.embedding_length"]) == (["embedding"], 384)


def test_base64_and_token_ids_give_what_floats_and_text_do(server):
    [vector] = vectors(server, TEXTS[0])
    [text] = vectors(server, TEXTS[0], encoding_format="base64")
    assert np.frombuffer(base64.b64decode(str(text)), "<f4").tolist() == vector.tolist()
    tokens = server.post("/tokenize", model=MINILM, prompt=TEXTS[0]).json()["tokens"]
    assert vectors(server, tokens).tolist() == vectors(server, [tokens]).tolist() == [vector.tolist()]


def test_dimensions_keeps_the_first_numbers_at_unit_length(server):
    [whole] = vectors(server, TEXTS[0])
    expected = whole[:10] / np.linalg.norm(whole[:10])
    np.testing.assert_allclose(vectors(server, TEXTS[0], dimensions=10), [expected], atol=1e-6)
    embedded = server.post("/api/embed", input=TEXTS[0], dimensions=10).json()["embeddings"]
    np.testing.assert_allclose(embedded, [expected], atol=1e-6)


def test_an_input_is_cut_only_when_that_is_asked_for(server):
    fitting = vectors(server, "word " * 254)
    tokens = server.post("/tokenize", model=MINILM, prompt=LONG).json()["tokens"]
    for given in (LONG, LONG * 1000, tokens):
        np.testing.assert_allclose(vectors(server, given, truncate=True), fitting, atol=1e-6)
    np.testing.assert_allclose(vectors(server, LONG, truncate_prompt_tokens=-1), fitting, atol=1e-6)
    np.testing.assert_allclose(vectors(server, LONG, truncate_prompt_tokens=5), vectors(server, "word " * 3))
    np.testing.assert_allclose(server.post("/api/embed", input=LONG).json()["embeddings"], fitting, atol=1e-6)


def test_text_after_a_long_run_of_spaces_is_not_lost(server):
    np.testing.assert_allclose(vectors(server, " " * 99_999 + "cat", truncate=True), vectors(server, "cat"))


@pytest.mark.parametrize("path", [RERANK, "/rerank", "/v2/rerank", "/v1/reranking"])
def test_documents_come_back_best_first(server, path):
    documents = [TEXTS[2], {"text": TEXTS[1]}, TEXTS[0]]
    body = server.post(path, query="Where does the cat sleep?", documents=documents, top_n=2).json()
    assert [result["index"] for result in body["results"]] == [2, 1]
    assert body["results"][0].keys() == {"index", "relevance_score"}
    body = server.post(path, query="interest", documents=documents, return_documents=True).json()
    assert (len(body["results"]), body["results"][0]["document"]) == (3, {"text": TEXTS[2]})


def test_a_document_is_cut_only_when_that_is_asked_for(server):
    assert scores(server, [LONG], max_tokens_per_doc=4) == scores(server, ["word " * 4])
    assert scores(server, [LONG], truncate=True) == scores(server, ["word " * 503])


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        (
            EMBEDDINGS,
            {"input": ["a", LONG]},
            "input[1] has 602 tokens, and this model's maximum context length is 256",
        ),
        (EMBEDDINGS, {"input": LONG * 1000}, "input has over "),
        (EMBEDDINGS, {"input": [101, *[9] * 300, 102]}, "input has 302 tokens"),
        (EMBEDDINGS, {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        (EMBEDDINGS, {"input": [101, 30522, 102]}, "from 0 to 30521"),
        (EMBEDDINGS, {"input": ["a", [101, 102]]}, "input: must be a string"),
        (EMBEDDINGS, {"input": [1.5]}, "input: must be a string"),
        (EMBEDDINGS, {"input": []}, "input: must not be empty"),
        (EMBEDDINGS, {"input": [""] * 16385}, "at most 16384"),
        (EMBEDDINGS, {}, "input: Field required"),
        (EMBEDDINGS, {"input": "a", "dimensions": 385}, "have only 384"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": 0}, "would hold no text"),
        (EMBEDDINGS, {"input": "a", "truncate": "START"}, "only an input's end"),
        ("/api/embed", {"input": ["a", LONG], "truncate": False}, "input[1] has 602 tokens"),
        ("/api/embed", {"prompt": "a"}, "send prompt to /api/embeddings"),
        ("/api/embeddings", {"prompt": LONG}, "prompt has 602 tokens"),
        ("/api/embeddings", {"input": "a"}, "send input to /api/embed"),
        (RERANK, {"query": "a", "documents": ["b", LONG]}, "documents[1] has 604 tokens with the query"),
        (RERANK, {"query": "a", "documents": [{"image": "b"}]}, "documents[0]: must be a string"),
        (RERANK, {"query": LONG, "documents": ["b"], "max_tokens_per_doc": 5}, "query has 603 tokens"),
        (EMBEDDINGS, {"input": "a", "truncation_side": "left"}, "truncation_side"),
        (EMBEDDINGS, {"input": " " * (2 << 20)}, "input has over 1048576 characters"),
        (RERANK, {"query": "a " * 500, "documents": ["b"] * 3000}, "more than 1048576 tokens"),
        (RERANK, {"query": "a", "documents": []}, "documents"),
        (RERANK, {"documents": ["a"]}, "query: Field required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_the_cause(server, path, body, said):
    response = server.post(path, **body)
    assert response.status_code == 400
    assert said in error_message(path, response.json())


def test_a_model_that_cannot_names_one_that_can(server, chat_model):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for path, body, able in [
        ("/v1/chat/completions", chat, chat_model),
        ("/v1/messages", chat, chat_model),
        ("/v1/messages/count_tokens", chat, chat_model),
        (EMBEDDINGS, {"input": "a"}, MINILM),
        ("/api/embed", {"input": "a"}, MINILM),
        (RERANK, {"query": "a", "documents": ["b"]}, MS_MARCO),
    ]:
        for model in {chat_model, MINILM, MS_MARCO} - {able}:
            response = server.post(path, model=model, **body)
            said = error_message(path, response.json())
            assert (response.status_code, said.endswith(f"use {able}")) == (400, True)
            assert f"{model} can " in said
    abilities = [entry["abilities"] for entry in server.http.get("/v1/models").json()["data"]]
    assert abilities == [["completion"], ["embedding"], ["rerank"]]


def test_a_server_without_an_embedder_says_how_to_get_one(scripted):
    assert f"such as {MINILM}" in scripted.post(EMBEDDINGS, input="a").json()["error"]["message"]


def test_a_request_of_many_inputs_is_prefill_with_one_outcome_and_one_line(cpu_server):
    vectors(cpu_server, "warm")
    names = ("prompt_tokens_total", "requests_total", "completion_tokens_total")
    before = [cpu_server.by_model(name)[MINILM] for name in names]
    texts = [TEXTS[number % 3] for number in range(402)]
    response = cpu_server.post(EMBEDDINGS, input=texts)
    ours = np.array([entry["embedding"] for entry in response.json()["data"]])
    tokens = 134 * (9 + 10 + 9)
    after = [cpu_server.by_model(name)[MINILM] for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [tokens, 1, 0]
    np.testing.assert_allclose(ours, np.tile(vectors(cpu_server, TEXTS), (134, 1)), atol=1e-4)

    request_id = response.headers["x-request-id"]
    done = cpu_server.done(request_id)
    assert len(cpu_server.lines(request_id)) == 1
    assert (done["prompt"], done["generated"], done["decode"], done["finish"]) == (tokens, 0, 0, "stop")
    assert cpu_server.http.get(f"/v1/requests/{request_id}").json()["expects_output"] is False
    assert math.isclose(done["prefill"], response.json()["timings"]["prompt_ms"] / 1000, abs_tol=1e-3)


def test_a_client_that_leaves_ends_its_request(server):
    vectors(server, "warm")
    before = server.by_model("prompt_tokens_total")[MINILM]
    with server.connection(EMBEDDINGS, {"input": ["word " * 100] * 2000}):
        wait_for(lambda: server.by_model("prompt_tokens_total")[MINILM] > before)
    assert "model " + MINILM in server.line("finish aborted")
    assert server.by_model("prompt_tokens_total")[MINILM] < before + 2000 * 102
    assert vectors(server, "again").shape == (1, 384)


def test_no_input_loads_or_unloads_as_in_ollama(server):
    def loaded():
        return MINILM in [model["name"] for model in server.http.get("/api/ps").json()["models"]]

    assert server.post("/api/embeddings", model=MINILM).json() == {"embedding": []}
    wait_for(loaded)
    assert server.post("/api/embed", model=MINILM, keep_alive=0).json() == {"model": MINILM, "embeddings": []}
    wait_for(lambda: not loaded())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, chat_model):
    """An embedder comes first. It does not normalise, and "!" makes its states NaN."""
    model = random_network("bert")
    model.embeddings.word_embeddings.weight[framing_tokenizer().encode("!")[1]] = torch.nan
    folder = save_embedder(model, tmp_path_factory.mktemp("embedder"), {"pooling_mode": "mean"})
    with serving(
        folder, chat_model, "--max-body-bytes", 1 << 20, "--max-total-body-bytes", 1 << 20
    ) as server:
        yield server


def test_only_ollamas_newer_route_normalises_whatever_the_model(tiny):
    [vector] = vectors(tiny, "a")
    assert np.linalg.norm(vector) > 2
    assert tiny.post("/api/embeddings", prompt="a").json()["embedding"] == vector.tolist()
    response = tiny.post("/api/embed", input="a")
    assert response.headers["x-request-id"].startswith("embd-")  # which names its span
    [embedded] = response.json()["embeddings"]
    np.testing.assert_allclose(embedded, vector / np.linalg.norm(vector), atol=1e-6)


def test_a_vector_that_is_not_finite_fails_its_request(tiny):
    response = tiny.post(EMBEDDINGS, input=["a", "b!", *["c"] * 500])
    assert response.status_code == 500
    assert response.json()["error"]["message"].startswith("input[1] failed")
    assert tiny.done(response.headers["x-request-id"])["finish"] == "failed"
    tiny.idle()


def test_results_count_against_the_memory_for_bodies(tiny):
    body = {"input": [""] * 3000}  # 12 KB, whose vectors take 576 KB
    with engine_paused(tiny), tiny.connection(EMBEDDINGS, body):
        wait_for(lambda: tiny.requests("active"))
        assert tiny.post(EMBEDDINGS, **body).json()["error"]["code"] == "bodies_full"


def test_a_chat_that_names_no_model_passes_the_embedder_over(tiny, chat_model):
    assert first_model(tiny.http) == chat_model
    counted = tiny.post("/v1/messages/count_tokens", messages=[{"role": "user", "content": "Hi"}])
    assert counted.json()["input_tokens"] > 0
