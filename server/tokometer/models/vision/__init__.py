"""The image side of a multimodal checkpoint, on transformers' processor and vision tower."""
