"""Clients' connections, from `accept` to `close`. Hypercorn's protocols speak HTTP and ASGI over them."""
