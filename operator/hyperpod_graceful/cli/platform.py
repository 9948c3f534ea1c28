"""Whether `status` and `doctor` are meant for Slurm or for Kubernetes."""

import argparse
import os
import shutil

from hyperpod_graceful.slurm import journals


def means_slurm(args: argparse.Namespace) -> bool:
    job = getattr(args, "job", None)
    if args.slurm or (job and journals.is_path(job)):
        return True
    if args.namespace or args.context or args.kubeconfig or getattr(args, "all_namespaces", False):
        return False
    if job and journals.JOB_ID.fullmatch(job) and journals.find(job):
        return True
    has_kubeconfig = os.environ.get("KUBECONFIG") or os.path.exists(os.path.expanduser("~/.kube/config"))
    return not has_kubeconfig and bool(shutil.which("scontrol") or (not job and journals.find(None)))
