"""The JSON values that states, instructions and criteria are made of."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, GetPydanticSchema

# Without a custom error, a bad value is reported three times, once for each member of the union.
Content = Annotated[
    str | dict[str, Any] | list[Any],
    GetPydanticSchema(
        lambda source, handler: {
            **handler(source),
            "custom_error_type": "content_type",
            "custom_error_message": "Input should be a string, an object or an array",
        }
    ),
]

# For a list or a dict. Listing a problem for each of 100,000 bad items takes seconds and hundreds of megabytes.
# pydantic's own `FailFast` does this for lists only.
FIRST_BAD_ITEM_ONLY = GetPydanticSchema(lambda source, handler: {**handler(source), "fail_fast": True})


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)


def as_text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def option_text(name: str, description: Any) -> str:
    """An option as most prompts show it."""
    return name if description in (None, "", name) else f"{name}: {as_text(description)}"
