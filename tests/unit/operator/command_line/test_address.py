import pytest

from hyperpod_graceful.command_line.address import stated_address


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("hyperpodrun train.py", (None, None)),
        ("hyperpodrun --server-host 10.0.0.1 --server-port=9000 train.py", ("10.0.0.1", 9000)),
        ("hyperpodrun --server-port=1 --server-p 9000 train.py", (None, 9000)),
        ("hyperpodrun train.py --server-host=judge --server-port=8000", (None, None)),
        ("serve --server-port 8000 & hyperpodrun --server-port 9000 train.py --server-port 7", (None, 9000)),
        ("hyperpodrun --server-host=$HOSTNAME --server-port=$PORT train.py", (None, 9001)),
        ("hyperpodrun $MORE --server-port=9000 train.py", (None, 9000)),
        ("./start.sh --server-port 9000", (None, 9000)),
        ("hyperpodrun --server-port=$UNSET train.py", (None, None)),
    ],
)
def test_only_the_agents_own_options_count(command, expected):
    container = {"command": ["sh", "-c", command], "env": [{"name": "PORT", "value": "9001"}]}
    assert stated_address(container) == expected


def test_arguments_for_an_unknown_entrypoint_count():
    assert stated_address({"args": ["--server-port", "9000", "train.py"]}) == (None, 9000)
