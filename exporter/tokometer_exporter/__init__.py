"""The ledger of tokens and seconds, its views and its routes. Imports neither torch nor the server."""

__version__ = "0.1.0"
