"""All that we know of torchrun (torch 2.4 and newer), which `accelerate launch` and others also run.

`hooks` and `rendezvous` run inside torchrun, and `follower` in the parent.
"""
