"""The ways in which people launch the agent, as bash scripts. AGENT is its command, ARGS its options."""

import shlex

SHAPES = {
    "absolute-path": '"$(type -ap hyperpodrun | tail -n 1)" ARGS; echo went on',
    "module": "python -m hyperpod_elastic_agent.run ARGS; echo went on",
    "python-which": 'python "$(command -v hyperpodrun)" ARGS',
    "tee": "AGENT 2>&1 | tee tee.log",
    "nested": (
        "cat >inner.sh <<'END'\nAGENT\necho went on\nEND\nsh -c 'bash inner.sh; echo went on' | tee tee.log"
    ),
    "login": "cat >login.sh <<'END'\nPATH=$KEPT\nAGENT\necho went on\nEND\nKEPT=$PATH bash -l login.sh",
    "venv": (
        "python -m venv --without-pip --system-site-packages venv && . venv/bin/activate"
        " && python -m hyperpod_elastic_agent.run ARGS && echo went on"
    ),
    "publish": "AGENT && echo went on",
    "sleep": "AGENT; echo went on; sleep infinity",
    "trap": "trap 'sleep 0.5; echo trap ran; exit 9' TERM; AGENT & wait; echo went on",
    "exit-trap": "trap 'echo trap ran' EXIT; AGENT; echo went on",
    "deaf": "trap '' TERM; AGENT; echo went on",
    "exec-tee": "exec > >(tee tee.log) 2>&1; exec AGENT",
    "overwritten-pythonpath": "export PYTHONPATH=/nowhere; AGENT; echo went on",
}


def in_shape(shape, options):
    return ["bash", "-c", shape.replace("AGENT", "hyperpodrun ARGS").replace("ARGS", shlex.join(options))]
