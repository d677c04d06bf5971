"""A live agent's step: from its messages and tools to a decider's answers. `POST /v1/agent/step` sits on this."""

from turnout.training.agent.requests import decide_step, step_request

__all__ = ["decide_step", "step_request"]
