"""Several processes as one node: the ranks that share a model under DDP or FSDP2.

Only the first rank gossips. While it is inside a call of its peer, the others do what it asks of them.
"""
