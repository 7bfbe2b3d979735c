"""The parts of benchmarks/gpu.py, which puts the checkout on the path before it imports them."""
