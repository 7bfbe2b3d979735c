"""The CUDA back end: Triton kernels, and PyTorch's products for 16-bit weights.

Importing a module of this package imports Triton. Every launch keeps three rules, so that a CUDA graph can
replay it and serving never compiles: it reads nothing back, its grid depends on shapes alone, and what
changes from step to step is a run-time argument that Triton is told not to specialise on.

A launch passes its tensors by position and all else by keyword, since two swapped integers give no error.
"""
