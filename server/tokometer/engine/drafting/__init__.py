"""Speculation: proposers guess tokens, and a step verifies them beside its own."""
