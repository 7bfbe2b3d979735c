"""The marks of an embedder or a reranker. Listing models needs them, and must not wait for PyTorch."""

MODULES = "modules.json"  # sentence-transformers' list of what a checkpoint runs
ROBERTA_FAMILIES = ("roberta", "xlm-roberta", "camembert")  # their positions start after the padding's id
ENCODER_FAMILIES = ("bert", *ROBERTA_FAMILIES)
CROSS_ENCODER_CLASS = "ForSequenceClassification"  # how its name ends
