"""Where a container's agent will listen."""

import re

from hyperpod_graceful.command_line.agent_options import SERVER_HOST, SERVER_PORT
from hyperpod_graceful.command_line.launch import find_launch
from hyperpod_graceful.command_line.programs import AGENT
from hyperpod_graceful.command_line.variables import container_variables
from hyperpod_graceful.model.fields import count, items
from hyperpod_graceful.model.names import Json


def command_text(container: Json) -> str:
    return " ".join(map(str, [*items(container, "command"), *items(container, "args")]))


def stated_address(container: Json) -> tuple[str | None, int | None]:
    """The host and the port, each None unless the command tells it."""
    text = command_text(container)
    if not re.search("--server-[hp]", text):
        return None, None  # most pods end here, so the webhook seldom has to read a script
    launch = find_launch(container, (), container_variables(container))
    if launch and launch.launcher == AGENT and launch.options.complete:
        stated = {option: word.text for option, word in launch.options.values.items()}
    else:  # probably a script that passes its arguments on
        stated = dict(re.findall(rf"--({SERVER_HOST}|{SERVER_PORT})[= ]+([\w.-]+)", text))
    host = stated.get(SERVER_HOST, "")
    return host if re.fullmatch(r"[\w.-]+", host) else None, count(stated.get(SERVER_PORT))
