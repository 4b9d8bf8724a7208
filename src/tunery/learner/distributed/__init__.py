"""The learner on several ranks, each of which is a process with one GPU, on torch.distributed.

Every rank calls `join` and then `load_on_rank`. Rank 0, the leader, holds the adapters and their optimisers, and uses
its model as it would on one GPU. The other ranks, the followers, call `follow`, and keep nothing that must be saved.

`leader.py` spreads an operation's passes over the ranks, with the `commands.py` that `follower.py` carries out.
`shards.py` divides the frozen base among several ranks with FSDP2, and `sharded_network.py` runs such a base.
"""

from tunery.learner.distributed.follower import follow
from tunery.learner.distributed.loading import load_on_rank
from tunery.learner.distributed.ranks import RankLostError, join

__all__ = ["RankLostError", "follow", "join", "load_on_rank"]
