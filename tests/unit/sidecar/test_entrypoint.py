"""The image's entrypoint, with a sidecar that crashes twice."""

import os
import subprocess

from tools.toolchain import ROOT

SIDECAR = """#!/bin/sh
echo >>starts
[ "$(wc -l <starts)" -gt 2 ] || exit 3
echo serving
exec tail -f /dev/null
"""


def test_the_container_outlives_crashes_of_the_sidecars_process_and_still_stops_on_sigterm(tmp_path):
    for name, text in {"hyperpod-graceful": SIDECAR, "sleep": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    command = ["sh", ROOT / "sidecar/image/hyperpod-graceful-entrypoint", "sidecar"]
    env, pipe = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, subprocess.PIPE
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=pipe, stderr=pipe, text=True) as container:
        first_line = container.stdout.readline()
        container.terminate()
        errors = container.communicate(timeout=30)[1]
    assert (first_line, errors.count("crashed (exit 3)"), container.returncode) == ("serving\n", 2, 0)
