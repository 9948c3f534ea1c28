"""All that the patch knows of AWS's agent: its internals, torch's launcher inside it, and its HTTP API.

`follower` runs in the parent, and the other modules inside the agent.
"""

from ...processes.proc import Process


def is_agent(process: Process) -> bool:
    """A program that imports the agent is known by its libraries: torch, and the agent's web server."""
    if process.has_variable("TORCHELASTIC_RUN_ID") or not process.has_loaded("libtorch"):
        return False
    names = {word.rpartition("/")[2] for word in process.arguments()[:4]}
    return bool(names & {"hyperpodrun", "hyperpod_elastic_agent.run"}) or process.has_loaded("uvloop")
