"""Requests and their typed questions. Each type is one class, which holds all that is particular to it."""

from turnout.heads.questions.base import Answer, Floats, LabelValue, QuestionType
from turnout.heads.questions.box import Box, box_logits
from turnout.heads.questions.checks import MalformedAnswer
from turnout.heads.questions.choice import Choice
from turnout.heads.questions.content import FIRST_BAD_ITEM_ONLY, Content, Schema, as_text, option_text
from turnout.heads.questions.edges import Edges
from turnout.heads.questions.noul import Noul
from turnout.heads.questions.request import MAX_NESTING, QUESTION_TYPES, Question, Request, parse
from turnout.heads.questions.score import MAX_SCORE_LEVELS, Score

__all__ = [
    "FIRST_BAD_ITEM_ONLY",
    "MAX_NESTING",
    "MAX_SCORE_LEVELS",
    "QUESTION_TYPES",
    "Answer",
    "Box",
    "Choice",
    "Content",
    "Edges",
    "Floats",
    "LabelValue",
    "MalformedAnswer",
    "Noul",
    "Question",
    "QuestionType",
    "Request",
    "Schema",
    "Score",
    "as_text",
    "box_logits",
    "option_text",
    "parse",
]
