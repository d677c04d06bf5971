"""Running a decider: the scheduler, the caches, the engines, and `Decider` on top."""

from typing import TYPE_CHECKING

__all__ = ["Decider"]

if TYPE_CHECKING:
    from turnout.engine.decider import Decider
else:

    def __getattr__(name):
        """`Decider` brings in torch, which takes seconds. The command line reads `settings.py` without that."""
        if name != "Decider":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from turnout.engine.decider import Decider

        return Decider
