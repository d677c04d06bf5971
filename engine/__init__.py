"""Running a decider: the scheduler, the caches, the torch engine, and `Decider` on top."""

from turnout.engine.decider import Decider

__all__ = ["Decider"]
