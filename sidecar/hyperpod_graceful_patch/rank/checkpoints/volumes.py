"""Whether what is written to a folder outlives the pod."""

import os
import re
from pathlib import Path

from ... import variables
from ...protocol import pod_files


def why_it_dies_with_the_pod(folder: Path) -> str | None:
    if os.environ.get(variables.STATE) != pod_files.POD_STATE:  # not in a pod
        return None
    return ephemeral_kind(folder.resolve(), os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))


def ephemeral_kind(folder: Path, mountinfo: str) -> str | None:
    depth, kind = 0, None
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, escaped = mount.split(" ")[3:5]
        point = Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped))
        # The deepest mount holds the folder, and of two at one place the later.
        if folder.is_relative_to(point) and len(point.parts) >= depth:
            depth, kind = len(point.parts), _kind(root, point, filesystem.split(" ")[0])
    return kind


def _kind(root: str, point: Path, filesystem: str) -> str | None:
    if point == Path("/"):
        return "on the container's own disk"
    if "kubernetes.io~empty-dir" in root:
        return "in an emptyDir volume"
    return "in memory" if filesystem in ("tmpfs", "ramfs") else None
