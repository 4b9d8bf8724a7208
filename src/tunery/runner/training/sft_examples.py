"""Turns a conversation into the tokens that a supervised job learns from."""

from tunery.datasets.conversations import Conversation
from tunery.engine.text import Tokenizer
from tunery.learner.types import Masked
from tunery.schemas.base import InvalidInputError
from tunery.schemas.models import CatalogEntry


def lessons(conversation: Conversation, tokenizer: Tokenizer, entry: CatalogEntry, thinking: bool) -> list[Masked]:
    """Each answer, up to the token that ends its turn, after exactly the prompt that serving would make for it.

    They make one sequence unless the template rewrites earlier turns, as those of reasoning models do.
    """
    if conversation.uses_tools and not entry.tool_parser:
        raise InvalidInputError(
            f"tools: the chat template of {entry.id} drops tools. Choose a model that lists `tools`."
        )
    turns, tools, found = conversation.messages, conversation.offered, list[Masked]()
    special = tokenizer.special_ids
    for at in (at for at, turn in enumerate(turns) if turn.taught):
        if turns[at].reasoning and not thinking:
            raise InvalidInputError(f"messages[{at}]: it has reasoning, so set `thinking` or remove that.")
        prompt = tokenizer.write(turns[:at], thinking, tools, asking=True)
        if not (whole := tokenizer.write(turns[: at + 1], thinking, tools, asking=False)).startswith(prompt):
            raise InvalidInputError(
                f"messages[{at}]: the chat template does not write this turn as it would follow its prompt. If it "
                "has <think> tags, set `thinking`; if `thinking` is set, give it reasoning."
            )
        if (turns[at].reasoning or "").strip() not in whole[len(prompt) :]:
            raise InvalidInputError(f"messages[{at}]: the chat template leaves its reasoning out. Put it in `content`.")
        asked, answer = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, whole[len(prompt) :]))
        if not (end := max((place for place, token_id in enumerate(answer, 1) if token_id in special), default=0)):
            raise InvalidInputError(
                f"messages[{at}]: the chat template puts no end token after it, so the model would not learn to stop."
            )
        if len(asked) + end > entry.context_length:
            raise InvalidInputError(
                f"messages[{at}]: with this turn the conversation has {len(asked) + end:,} tokens, and the model's "
                f"context is {entry.context_length:,}. Shorten it."
            )
        follows = found and asked[: len(found[-1].token_ids)] == found[-1].token_ids
        earlier = found.pop().sampled if follows else []
        found.append(Masked(asked + answer[:end], earlier + [False] * (len(asked) - len(earlier)) + [True] * end))
    return found
