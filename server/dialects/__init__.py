"""The hosted APIs, each a thin translation to the one request type and back."""

from turnout.heads.urls import DIALECT_BY_ROUTE
from turnout.server.dialects.call import ApiCall
from turnout.server.dialects.gateway import GatewayCall
from turnout.server.dialects.openai import OpenAICall
from turnout.server.dialects.openrouter import OpenRouterCall
from turnout.server.dialects.typesafe import TypeSafeCall

DIALECTS: list[type[ApiCall]] = [TypeSafeCall, OpenRouterCall, OpenAICall, GatewayCall]

_BY_NAME = {dialect.name: dialect for dialect in DIALECTS}
ROUTES = {route: _BY_NAME[name] for route, name in DIALECT_BY_ROUTE.items()}
