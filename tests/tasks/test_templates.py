"""What a template may print, and how much time and memory it may take."""

import pytest

from beam_llm import RowError
from beam_llm.tasks import limits
from beam_llm.tasks.templates import Template
from tests.support.jobs import codes

PNG = b"\x89PNG"
ROW = {"image": PNG, "files": [{"name": "a", "data": PNG}], "buffer": bytearray(b"hi"), "n": 10**11}


def render(source):
    return Template(source, "prompt_template").render(ROW)


def test_only_a_row_that_prints_bytes_or_passes_a_limit_fails(generate, server):
    cells = {"text": ("a", 2), "bytes": (PNG, 2), "nested": ([PNG], 2), "huge": ("a", 10**11)}
    rows = [{"id": name, "cell": cell, "n": n, "image": PNG} for name, (cell, n) in cells.items()]
    answered = generate(rows, prompt_template='{{ cell }} {{ "x" * n }}')

    assert codes(answered, "id") == {**dict.fromkeys(cells, "invalid_input"), "text": None}
    assert server.prompts == ["a xx"]
    assert {row["image"] for row in answered} == {PNG}


@pytest.mark.parametrize(
    "expression",
    [
        *("image", "buffer", "image[:2]", "files", "row", "(1, image)", "files[0].values()"),
        *(
            "'a' ~ image",
            "'a' ~ files",
            "[image] | join",
            "files | join(',', 'data')",
            "[1, 2] | join(image)",
        ),
        *("files | tojson", "image | string", "image | upper", "files | pprint", "'a' | replace('a', image)"),
        *("'%s' % image", "'%s' | format(image)", "'{}'.format(image)", "[image] | map('string') | first"),
    ],
)
def test_bytes_never_become_text(expression):
    with pytest.raises(RowError, match="invalid_input: prompt_template: it prints bytes"):
        render("{{ " + expression + " }}")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{% if image %}{{ image | length }}{% endif %} {{ buffer.decode() }}", "4 hi"),
        ("{{ files | join(', ', attribute='name') }}{{ files | map(attribute='name') | join }}", "aa"),
        (
            "{% for x in [1, 2] %}{% set y = image %}{{ '{}/{}'.format(x, loop.length) }}{% endfor %}",
            "1/22/2",
        ),
        ("{% for x in [[1], 2] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}", "12"),
        ("{% macro m(x) %}<{{ x }}>{% endmacro %}{% filter upper %}{{ m('a') }}{% endfilter %}", "<A>"),
        ("{{ '%d%%' % n }} {{ 2 ** 3 * 2 }} {{ '-'.join('ab' | map('upper')) }}", "100000000000% 16 A-B"),
        ("{{ ('x' * 2 * 10**7) | trim | truncate(5, true, '') }}{{ 'abc'[1:] ~ 1 }}", "xxxxxbc1"),
    ],
)
def test_ordinary_templates_are_untouched(source, text):
    assert render(source) == text


@pytest.mark.parametrize(
    "source",
    [
        *("{{ n * [1] }}", "{{ 'x' * 10**11 }}", "{{ 'x' | center(n) }}", "{{ 'x'.ljust(n) }}"),
        *("{{ 'x' | indent(n) }}", "{{ '%*s' % (n, 'x') }}", "{{ '{:>{}}'.format('x', n) }}"),
        *("{{ '%99999999999s' | format('x') }}", "{{ ['x' * 10**6] * 10**6 }}", "{{ [1] | tojson(n) }}"),
        *("{{ ('x' * 10**6) | replace('x', 'y' * 10**6) }}", "{{ range(99999) | join('y' * 10**7) }}"),
        "{% set s = namespace(x='x') %}{% for _ in range(99) %}{% set s.x = s.x ~ s.x %}{% endfor %}",
    ],
)
def test_memory_is_limited(source):
    with pytest.raises(RowError, match="more than 100 MB"):
        render(source)


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{% set s = 'x' * 10**6 %}{% for _ in range(9999) %}{{ s }}{% endfor %}", "10,000,000 characters"),
        ("{{ 9 ** n }}", "100,000 bits"),
    ],
)
def test_the_prompt_and_numbers_are_limited(source, limit):
    with pytest.raises(RowError, match=limit):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro m(d) %}{% if d %}{{ m(d - 1) }}{{ m(d - 1) }}{% endif %}{% endmacro %}{{ m(50) }}",
    ],
)
def test_time_is_limited(source, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CPU_SECS", 0.02)

    with pytest.raises(RowError, match=r"takes more than 0\.02 seconds"):
        render(source)
