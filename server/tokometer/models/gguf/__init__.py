"""Reads GGUF files: a model's config, tokenizer, template and weights in one."""
