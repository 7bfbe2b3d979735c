"""Commands for the models on this machine. They need no server, and never import torch."""
