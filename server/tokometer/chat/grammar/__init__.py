"""Writes schemas, tools and a reply's layout as llguidance's grammars."""
