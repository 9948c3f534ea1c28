"""A launcher starts the ranks. Each has a folder here, with how to hold it and what its exit means.

A folder's `hooks.install` runs inside the launcher, and its `follower.follow` in the parent. `plain` has no
hooks: it stands for all other launchers, which we know only by their ranks.
"""

# The module whose import shows that a Python may be a launcher, and that launcher's folder.
BY_IMPORT = {"hyperpod_elastic_agent": "hyperpod", "torch.distributed.launcher.api": "torchrun"}
