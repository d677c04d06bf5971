"""The hosted APIs, each a thin translation to the one request type and back."""

from collections.abc import Mapping

from turnout.heads.urls import DIALECT_BY_ROUTE
from turnout.server.dialects.call import ApiCall
from turnout.server.dialects.gateway import GatewayCall
from turnout.server.dialects.gemini import KEY_HEADER, GeminiCall
from turnout.server.dialects.openai import OpenAICall
from turnout.server.dialects.openrouter import OpenRouterCall
from turnout.server.dialects.typesafe import TypeSafeCall

DIALECTS: list[type[ApiCall]] = [TypeSafeCall, OpenRouterCall, OpenAICall, GatewayCall, GeminiCall]

_BY_NAME = {dialect.name: dialect for dialect in DIALECTS}
ROUTES = {route: _BY_NAME[name] for route, name in DIALECT_BY_ROUTE.items()}


def dialect_of_caller(usual: type[ApiCall], headers: Mapping[str, str]) -> type[ApiCall]:
    """`usual` is the route's. Google's client posts to /v1/decisions by default, so only its key tells it apart."""
    return GeminiCall if usual is OpenAICall and KEY_HEADER in headers else usual
