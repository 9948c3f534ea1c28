from pathlib import Path

import pytest

from hyperpod_graceful_patch.rank.checkpoints import volumes

MOUNTS = r"""1 0 0:1 / / rw - overlay overlay rw
2 1 0:2 /pvc /fsx rw shared:1 - lustre 10.0.0.1@tcp:/fs rw
3 2 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/tmp /fsx/my\040scratch rw - xfs /dev/a rw
4 1 0:4 / /dev/shm rw - tmpfs shm rw"""


@pytest.mark.parametrize(
    ("folder", "kind"),
    [
        ("/fsx/llama", None),
        ("/fsx2/llama", "on the container's own disk"),
        ("/fsx/my scratch/out", "in an emptyDir volume"),
        ("/dev/shm/out", "in memory"),
    ],
)
def test_a_folder_that_dies_with_the_pod_is_told_from_one_that_does_not(folder, kind):
    assert volumes.ephemeral_kind(Path(folder), MOUNTS) == kind
