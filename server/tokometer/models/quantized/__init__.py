"""Translates the quantised tensors of safetensors checkpoints into GGML's blocks, or into floats."""
