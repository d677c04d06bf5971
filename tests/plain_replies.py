"""The plain path for an untrained model's own-word replies: whole sequences, and the full vocabulary's logits."""

import functools

import torch

from turnout.engine.tree.internals.of_transformers import without_kernel


@torch.no_grad()
def log_probabilities(stock, prompt, replies):
    """At each token, a reply gets its share among the tokens with which some reply goes on."""

    @functools.cache
    def next_logits(written):
        with without_kernel(stock):
            return stock(torch.tensor([[*prompt, *written]])).logits[0, -1]

    totals = torch.zeros(len(replies))
    for number, reply in enumerate(replies):
        for length, token in enumerate(reply):
            rivals = sorted({other[length] for other in replies if other[:length] == reply[:length]})
            if len(rivals) > 1:
                totals[number] += next_logits(tuple(reply[:length]))[rivals].log_softmax(0)[rivals.index(token)]
        totals[number] -= torch.tensor(replies.count(reply)).log()
    return totals


def of_names(stock, format, message_parts, reply, names):
    """`message_parts` make up the user's message. Each is tokenised alone, as segments are."""
    vocabulary = format.vocabulary
    before, after = map(vocabulary.markup, vocabulary.chat_frame(format.wording.system))
    prompt = before + [token for part in message_parts for token in vocabulary.text(part)] + after
    return log_probabilities(stock, prompt, [vocabulary.text(reply.format(f'"{name}"')) for name in names])


def of_levels(stock, format, state, instructions, levels):
    listed = "".join(f'\n"{level}"' for level in levels)
    return of_names(stock, format, [f"{state}\n\n", f"Question: {instructions}{listed}"], "Answer: {}", levels)


def of_long_list(stock, format, state, instructions, names, list_first=True):
    """The reply to the request, and the prior."""
    listed, reply = "".join(f'\n"{name}"' for name in names), "The option that best fits the text is {}."
    ahead = f"Options:{listed}\n\nText:\n"
    asked = [ahead, f"{state}\n\n", f"Question: {instructions}"]
    if not list_first:
        asked = [f"{state}\n\n", f"Question: {instructions}{listed}"]
    return [of_names(stock, format, parts, reply, names) for parts in (asked, [ahead, "\n\n", "Question: "])]
