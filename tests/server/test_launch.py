import socket

import pytest

from sglang_amd_layers.errors import UserError
from sglang_amd_layers.server.launch import reserved_port


def test_a_reserved_port_is_free_for_its_server_alone():
    with reserved_port() as port:
        with socket.socket() as other, pytest.raises(OSError):
            other.bind(("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", port)), pytest.raises(UserError, match=f"Port {port} is in use"):
            reserved_port(port).__enter__()
