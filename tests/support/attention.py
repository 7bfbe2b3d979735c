"""Variants of an attention layer and of its page table, for the tests of every back end."""

from dataclasses import replace

import torch

from tokometer_kernels.interface import PAGE_SIZE, Norm


def with_features(attention, names):
    """The layer with these optional fields set, to random values where they are tensors."""
    values = {
        "sinks": 2 + 2 * torch.randn(attention.heads),  # large enough to count beside hundreds of keys
        "query_scales": 0.5 + torch.rand(len(attention.rope)),
        "value_norm": Norm(torch.randn(attention.head_dim), attention.norm_eps or 0.1),
        "rope_spread": True,
        "keys_as_values": True,
    }
    return replace(attention, **{name: values[name] for name in names})


def without_old_pages(table, cached, window, page):
    """The table with `page` for each one that is wholly behind the window of a sequence's next token."""
    first_seen = (cached + 1 - window) // PAGE_SIZE
    return torch.where(torch.arange(table.shape[1]) < first_seen[:, None], page, table)
