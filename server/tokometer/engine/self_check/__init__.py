"""Proves a device before it serves: a loaded model's kernels against the reference, and its graphs."""
