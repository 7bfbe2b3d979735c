"""Finds the reasoning and the tool calls in a reply's text, as it arrives."""
