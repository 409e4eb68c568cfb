"""Chat templates for tiny models, one for each way in which real ones write tool calls."""

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: {{ opening }}"


def with_calls(call, separator=""):
    """`opening` is a variable for what the template adds after the assistant's name."""
    return (
        "{% if tools %}tools: {{ tools | tojson }}{% endif %}{# </think> #}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for each in m.tool_calls %}{% set f = each.function %}"
        f"{{{{ '' if loop.first else {separator!r} }}}}{call}"
        "{% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {{ opening }}{% endif %}"
    )


TAGGED = with_calls(
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>', "\n"
)
BARE = with_calls('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', "; ")
UNCLOSED = with_calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
MARKUP = with_calls(
    "<call={{ f.name }}>{% for k in f.arguments %}<{{ k }}>{{ f.arguments[k] }};{% endfor %}</call>"
)
MARKUP_RESPONSE = {
    "start_anchor": "assistant: ",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<call=(?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?);"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<end>", "content": "text"},
    },
}
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]")
