"""The places where models are kept. Nothing here imports torch or transformers."""
