"""The other tests are safe to run only while these hold."""

import socket

import pytest

pytestmark = pytest.mark.timeout(1200)  # the first run installs an SDK


def run_code(account, code):
    script = account.folder / "script.py"
    script.write_text(code)
    return account.run("sagemaker-2.257.7", script)


def test_a_connection_is_refused_and_logged_even_if_the_script_swallows_the_error(account):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"socket.socket().connect({server.getsockname()})"
        result = run_code(
            account, f"import contextlib, socket\nwith contextlib.suppress(Exception): {connect}"
        )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()

    assert result.returncode == 0
    assert [line.split()[0] for line in account.refused()] == ["socket.connect"]


def test_a_name_lookup_is_refused(account):
    run_code(account, "import socket\nsocket.getaddrinfo('127.0.0.1', 0)")

    assert [line.split()[0] for line in account.refused()] == ["socket.getaddrinfo"]


def test_an_operation_without_a_stub_is_refused(account):
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = f"boto3.client('sagemaker', endpoint_url='http://127.0.0.1:{server.getsockname()[1]}')"
        run_code(account, f"import boto3\n{client}.list_clusters()")

    assert account.refused() == ["ListClusters has no stub"]
