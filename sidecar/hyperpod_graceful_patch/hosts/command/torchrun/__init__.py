"""All that we know of torchrun (torch 2.4 and newer), which `accelerate launch` and others also run.

`hooks`, `link` and `rendezvous` run inside torchrun. `follower` and `decisions` run in the parent.
"""
