"""Chat templates, as the formats see them."""

import pytest
import tiny

from turnout.heads.formats.vocabulary import Vocabulary


@pytest.mark.parametrize(
    "date",
    [
        '{{ strftime_now("%d %B %Y") }}',
        "{% if strftime_now is defined %}{{ strftime_now( '%d %B' ) ~ ' ' ~ strftime_now('%Y') }}{% endif %}",
    ],
)
def test_a_template_that_prints_the_date_prints_the_same_one_every_day(date):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = date + tiny.TEMPLATE
    before, _ = Vocabulary(tokenizer, 100).chat_frame("Be brief.")
    assert before.startswith("01 January 2026<|im_start|>system\nBe brief.")
