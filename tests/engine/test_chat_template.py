import pytest

from beam_llm import ConfigurationError, RowError
from beam_llm.engine.chat_template import ChatTemplate

HELLO = [{"role": "user", "content": "hello"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
CALL = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}]


@pytest.mark.parametrize(
    ("source", "messages", "fields", "text"),
    [
        ("  {% if true %}\nx\n  {% endif %}\n", HELLO, {}, "x\n"),
        ("{% for m in messages * 2 %}{{ m.content }}{% break %}{% endfor %}", HELLO, {}, "hello"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", HELLO, {}, "hello"),
        ("{{ tools | tojson }}", HELLO, {"tools": [{"z": "<é>", "a": 1}]}, '[{"z": "<é>", "a": 1}]'),
        ("{{ tools is none }} {{ add_generation_prompt }} {{ unknown }}", HELLO, {}, "True True "),
        ("{{ think }}", HELLO, {"chat_template_kwargs": {"think": False}}, "False"),
        ("{{ strftime_now('%%') }}", HELLO, {}, "%"),
        ("{{ messages[0].content }}", PARTS, {}, "a\nb"),
        ("{% for part in messages[0]['content'] %}[{{ part.text }}]{% endfor %}", HELLO, {}, "[hello]"),
        ("{{ messages[0].tool_calls[0].function.arguments.x }}", CALL, {}, "1"),
        ("<{{ messages[0].content }}>", HELLO, {"continue_final_message": True}, "<hello"),
    ],
)
def test_it_renders_as_the_engine_does(source, messages, fields, text):
    assert ChatTemplate(source, {}).render(messages, fields) == text


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_rejects_the_row(source, cause):
    with pytest.raises(RowError, match=cause):
        ChatTemplate(source, {}).render(HELLO, {})


def test_a_broken_template_names_its_line():
    with pytest.raises(ConfigurationError, match=r"line 2.*chat_template"):
        ChatTemplate("\n{% if %}", {})
