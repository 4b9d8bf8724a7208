"""Jinja that several formats put before a model's own chat template.

Makers' templates have gaps: one ignores tools, another raises an error on a call's id. A prelude closes them by
rewriting the variables that the template reads, such as `messages`. Being part of the template, it works alike in
transformers, in vLLM and in a downloaded model. Apart from a switch for thinking, it changes nothing in the prompt for
a conversation that has no tools and no reasoning.
"""


def for_each_message(rewrite: str) -> str:
    """Return Jinja that runs `rewrite` on each `message`. It appends the new messages to `rewritten.messages`.

    It may keep other state in `rewritten`, since Jinja forgets plain variables from one message to the next.
    """
    return f"""
{{%- set rewritten = namespace(messages=[]) -%}}
{{%- for message in messages -%}}
{rewrite.strip()}
{{%- endfor -%}}
{{%- set messages = rewritten.messages -%}}
"""


def calls_as_content(calls: str) -> str:
    """Return Jinja that moves a turn's calls into its content. The Jinja in `calls` writes `message.tool_calls`."""
    return for_each_message(f"""
{{%- if message.tool_calls -%}}
  {{%- set written -%}}{calls.strip()}{{%- endset -%}}
  {{%- set message = {{"role": "assistant", "content": (message.content or "") ~ written}} -%}}
{{%- endif -%}}
{{%- set rewritten.messages = rewritten.messages + [message] -%}}
""")


# A call that could not be parsed is content, and an episode still answers it with a result. Strict templates drop or
# refuse a result that follows no call, so it becomes the user's message.
UNASKED_RESULTS_AS_USER = for_each_message("""
{%- if message.role != "tool" -%}
  {%- set rewritten.has_calls = message.tool_calls -%}
{%- elif not rewritten.has_calls -%}
  {%- set message = {"role": "user", "content": message.content} -%}
{%- endif -%}
{%- set rewritten.messages = rewritten.messages + [message] -%}
""")
