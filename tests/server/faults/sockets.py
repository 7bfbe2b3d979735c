"""What the kernel knows of a connection."""

import psutil


def closed_by(server, client):
    """Whether the server has ended its side, even if the client has yet to read that far."""
    return not any(
        (each.laddr.port, each.raddr, each.status)
        == (server.port, client.getsockname(), psutil.CONN_ESTABLISHED)
        for each in psutil.net_connections("tcp4")
    )
