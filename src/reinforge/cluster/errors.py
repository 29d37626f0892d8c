"""How the death of a worker shows on the controller."""

from reinforge.core.errors import ReinforgeError, StateLost


class WorkerLost(ReinforgeError):
    """A worker's process or node is gone. Its work may be given to another."""


class LearnerLost(StateLost):
    """A learner is gone, and its shard with it. The run goes back to its last checkpoint."""
