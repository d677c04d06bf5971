"""The tools that an agent was offered, from their definitions in any vendor's form."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from turnout.training.episodes.values import Json, decoded, first, first_filled

Tools = dict[str, str | None]  # Descriptions by name.

NESTING_FIELDS = ("function", "custom", "toolSpec", "tool_spec", "tool", "json_schema")
LIST_FIELDS = ("functionDeclarations", "function_declarations", "tools", "allowed_tools", "tool_names")
SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema")
SERVER_TYPES = ("mcp", "mcp_toolset")  # They name a server, whose tools are known only once listed or called.
VERSION_OF_BUILT_IN = re.compile(r"(_use)?(_preview)?(_[\d_]+)?$")  # Its calls are `web_search_call`, whatever this is.


class _Definition(NamedTuple):
    namespace: str | None
    name: Any
    description: Any


def tools(definitions: Any) -> Tools:
    """From a list of definitions, or from a map by name. A name that two namespaces share becomes `namespace.name`."""
    definitions = decoded(definitions)
    if isinstance(definitions, Mapping):
        offered = {
            name: text.get("description") if isinstance(text, dict) else text for name, text in definitions.items()
        }
    else:
        found = list(_definitions(definitions or (), None))
        namespaces_by_name = Counter(name for _, name in {(tool.namespace, tool.name) for tool in found})
        offered = {
            f"{namespace}.{name}" if namespace and namespaces_by_name[name] > 1 else name: description or None
            for namespace, name, description in found
        }
    if not all(isinstance(name, str) and isinstance(text, str | None) for name, text in offered.items()):
        raise TypeError("a tool's name and description must be text")
    return offered


def is_definition(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if value.get("type") == "function" and isinstance(value.get("function"), dict):
        return "arguments" not in value["function"]
    return isinstance(value.get("name"), str) and isinstance(first(value, SCHEMA_FIELDS), dict)


def _definitions(listed: Any, namespace: str | None) -> Iterator[_Definition]:
    if isinstance(listed, dict):
        listed = [listed]
    elif isinstance(listed, str):
        raise TypeError("tools must be a list")
    for tool in map(decoded, listed):
        if isinstance(tool, str):
            yield _Definition(namespace, tool, None)
        elif inner := first_filled(tool, NESTING_FIELDS):
            yield from _definitions([inner], namespace)
        elif inner := first_filled(tool, LIST_FIELDS):
            yield from _definitions(inner, tool.get("name"))
        elif tool.get("name"):
            yield _Definition(namespace, tool["name"], tool.get("description"))
        elif tool.get("type") not in SERVER_TYPES:
            yield from (_Definition(None, name, None) for name in _built_in_names(tool))


def _built_in_names(tool: Json) -> list[str]:
    """OpenAI names a tool of its own by a type, and Gemini by a field, as in `{"codeExecution": {}}`."""
    if tool.get("type"):
        return [VERSION_OF_BUILT_IN.sub("", tool["type"][:100])]
    # Gemini's other tools, such as its search, leave no call in a reply, so no step could be labelled with them.
    return ["code_execution"] if first(tool, ("codeExecution", "code_execution")) is not None else []
