"""The Makefile's first steps. Nothing is installed yet, so they use only the standard library."""
