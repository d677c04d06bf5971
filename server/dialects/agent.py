"""An agent's step, once server/routes/agent.py has rewritten it. It is answered and refused in TypeSafe's words."""

from turnout.heads.errors import Location
from turnout.server.dialects.typesafe import TypeSafeCall
from turnout.training.agent.step import StepBody
from turnout.training.state import NEXT_TOOL


class AgentStepCall(TypeSafeCall):
    name = "agent_step"
    schema = StepBody  # type: ignore[assignment]
    example = {  # noqa: RUF012
        "messages": [{"role": "user", "content": "Where is my kettle? Order 4354."}],
        "tools": [
            {"type": "function", "function": {"name": "find_order", "description": "Look up an order by its number."}},
            {
                "type": "function",
                "function": {"name": "hand_over", "description": "Pass the chat to a person."},
            },
        ],
    }

    def place_in_body(self, place: Location) -> Location:
        return ("tools",) if place[:2] == ("questions", NEXT_TOOL) else place
