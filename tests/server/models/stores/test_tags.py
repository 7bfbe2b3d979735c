"""Which file of a repository a tag means."""

import pytest

from tokometer.errors import StartupError
from tokometer.models.stores.repo import HubName, parse_hub_name
from tokometer.models.stores.tags import choose, gguf_models, tag_of

COMPANIONS = [
    "mmproj-F16.gguf",
    "MMPROJ-Tiny-Q8_0.gguf",
    "imatrix_unsloth.gguf",
    "Tiny.imatrix.gguf",
    "mtp-Tiny-Q4_K_M.gguf",
    "._Tiny-Q4_K_M.gguf",
]
SPLIT = ("BF16/Tiny-BF16-00001-of-00002.gguf", "BF16/Tiny-BF16-00002-of-00002.gguf")
FILES = [
    *COMPANIONS,
    *reversed(SPLIT),
    "README.md",
    "Tiny-IQ4_XS.gguf",
    "Tiny-Q4_K_M.gguf",
    "Tiny-Q6_K.gguf",
    "Tiny-Q6_K_L.gguf",
    "Tiny-UD-Q6_K.gguf",
    "Tiny-UD-Q4_K_XL.gguf",
    "tiny.q8_0.GGUF",
]


@pytest.mark.parametrize(
    ("tag", "parts"),
    [
        ("Q4_K_M", ("Tiny-Q4_K_M.gguf",)),
        ("q4_k_m", ("Tiny-Q4_K_M.gguf",)),
        ("Q8_0", ("tiny.q8_0.GGUF",)),
        ("Q6_K", ("Tiny-Q6_K.gguf",)),
        ("ud-q6_k", ("Tiny-UD-Q6_K.gguf",)),
        ("Q4_K_XL", ("Tiny-UD-Q4_K_XL.gguf",)),
        ("tiny-iq4_xs.gguf", ("Tiny-IQ4_XS.gguf",)),
        ("bf16", SPLIT),
        (SPLIT[1], SPLIT),
    ],
)
def test_a_tag_means_one_model(tag, parts):
    assert choose("o/r", FILES, tag).parts == parts


@pytest.mark.parametrize("tag", ["Q5_K_M", "F16", "Q4_K", "K_M", "Q4_XS", "*", *COMPANIONS])
def test_a_tag_of_no_model_gets_the_list_of_tags(tag):
    with pytest.raises(StartupError) as refusal:
        choose("o/r", FILES, tag)
    assert str(refusal.value) == (
        f"o/r has no GGUF model with the tag {tag}. "
        "Its tags are: BF16, IQ4_XS, Q4_K_M, Q6_K, Q6_K_L, UD-Q4_K_XL, UD-Q6_K, Q8_0"
    )


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["a-F16.gguf", "a-Q8_0.gguf", "b-Q4_K_M.gguf"], "b-Q4_K_M.gguf"),
        (["a-F16.gguf", "a-Q8_0.gguf", *COMPANIONS], "a-Q8_0.gguf"),
        (["only.gguf", *COMPANIONS], "only.gguf"),
        (["Tiny-MTP-Q8_0.gguf", "mtp-Tiny-Q8_0.gguf"], "Tiny-MTP-Q8_0.gguf"),
        (["a-Q8_0-00001-of-00002.gguf", "a-Q8_0-00002-of-00002.gguf", "a-Q8_0.gguf"], "a-Q8_0.gguf"),
    ],
)
def test_with_no_tag(files, chosen):
    assert choose("o/r", files, None).parts == (chosen,)


@pytest.mark.parametrize(
    ("files", "tag", "said"),
    [
        (["a-F16.gguf", "a-Q2_K.gguf"], None, "several GGUF files; give o/r:TAG with one of: F16, Q2_K"),
        (["a-1B-Q8_0.gguf", "a-3B-Q8_0.gguf", "a-F16.gguf"], "Q8_0", "one of: 1B-Q8_0, 3B-Q8_0$"),
        (COMPANIONS, "F16", "o/r has no GGUF model"),
    ],
)
def test_no_model_is_guessed(files, tag, said):
    with pytest.raises(StartupError, match=said):
        choose("o/r", files, tag)


def test_each_listed_tag_means_its_model():
    files = [*FILES, "old/Tiny-Q4_K_M.gguf", "Tiny-BF16-Q4_0.gguf", "plain.gguf", "Plain.gguf"]
    models = gguf_models(files)
    assert len(models) == 12
    assert [choose("o/r", files, tag_of(model, models)) for model in models] == models


@pytest.mark.parametrize(
    ("name", "parsed"),
    [
        ("gpt2", HubName("gpt2")),
        ("o/r:Q8_0", HubName("o/r", "Q8_0")),
        ("hf.co/o/r:Q8_0", HubName("o/r", "Q8_0")),
        ("o/r:BF16/a.gguf", HubName("o/r", "BF16/a.gguf")),
        ("llama3:8b", None),
        ("o/r:", None),
        ("o/r/file", None),
        ("../r", None),
    ],
)
def test_hub_names(name, parsed):
    assert parse_hub_name(name) == parsed
