"""The hosted APIs, each a thin translation to the one request type and back."""

from turnout.server.dialects.call import Call
from turnout.server.dialects.gateway import GatewayCall
from turnout.server.dialects.openai import OpenAICall
from turnout.server.dialects.openrouter import OpenRouterCall
from turnout.server.dialects.typesafe import TypeSafeCall

ROUTES: dict[str, type[Call]] = {
    "/v1/systemone": TypeSafeCall,
    "/api/alpha/decisions": OpenRouterCall,
    "/api/v1/systemone": OpenRouterCall,
    "/v1/decisions": OpenAICall,
    "/v4/ai/decision-model": GatewayCall,
    "/v4/ai/evaluation-model": GatewayCall,  # Where @ai-sdk/gateway posts before 4.0.104.
    "/typesafe/v1/systemone": TypeSafeCall,  # Where Vercel's gateway has it.
}
