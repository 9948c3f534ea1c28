"""Stand-ins for Pyxis and for HyperPod's auto-resume, before the real srun. Usage: plugins.py SRUN WORDS...

They follow the docs of both. In a container only the mounted folders of our installation exist, and the
image's PATH wins. With --auto-resume=1, a step that has failed runs again if a file `replaced` exists.
"""

import json
import os
import shlex
import subprocess
import sys

srun, *words = sys.argv[1:]
given, kept = {}, []
while words[0].startswith("-"):
    name, equals, value = words.pop(0).partition("=")
    if name.startswith("--container-") or name == "--auto-resume":
        given[name] = value if equals else words.pop(0)  # The last one wins.
    else:
        kept.append(name + equals + value)

if "--container-image" in given:
    with open(given["--container-image"]) as file:
        image = json.load(file)
    mount = f"{image['busybox']} mount"
    lines = [
        "set -e",
        "staged=$(mktemp -d)",
        f'{mount} --rbind /opt "$staged"',
        f"{mount} -t tmpfs none /opt",
    ]
    for each in os.listdir("/opt"):  # The machine's Python may be there.
        lines.append(f'ln -s "$staged"/{shlex.quote(each)} /opt/')
    for each in filter(None, given.get("--container-mounts", "").split(",")):
        source, target = map(shlex.quote, each.split(":")[:2])
        lines += [f"mkdir -p {target}", f"{mount} --bind {source} {target}"]
        lines += [f"{mount} -o remount,bind,ro {target}"] * each.endswith(":ro")
    lines += [f"{mount} -t tmpfs none {shlex.quote(each)}" for each in image["lacks"]]
    lines.append(f'PATH={shlex.quote(image["path"])} exec "$@"')
    words = ["unshare", "--mount", "/bin/sh", "-c", "\n".join(lines), "container", *words]

while (code := subprocess.call([srun, *kept, *words])) and given.get("--auto-resume") == "1":
    if not os.path.exists("replaced"):
        break
    os.unlink("replaced")
    print("[Auto Resume] the step runs again", file=sys.stderr, flush=True)
sys.exit(code)
