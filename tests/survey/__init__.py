"""Tries the slow path on a tiny checkpoint of every causal model type in transformers."""
