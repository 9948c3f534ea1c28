import socket

from hyperpod_graceful.rehearsal.agent_api import free_port


def test_a_free_port_is_kept_for_the_server_that_it_was_chosen_for():
    ports = [free_port() for _ in range(500)]
    assert len(set(ports)) == len(ports)
    socket.create_server(("127.0.0.1", ports[0])).close()
