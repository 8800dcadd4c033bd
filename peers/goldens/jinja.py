"""Write formats/internal/jinja/testdata/goldens.json: what transformers' Jinja makes of templates.

A template that fails there has null for its text. Beside the templates that are written out, random
expressions put every operator, method, filter and test to every kind of value.
Run from anywhere: python peers/goldens/jinja.py
"""

import json
import random
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

GOLDENS = Path(__file__).resolve().parents[2] / "formats/internal/jinja/testdata/goldens.json"
RANDOM_EXPRESSIONS = 600

TEMPLATES = [
    "a\n  {% if 1 %}\n  b\n  {% endif %}\n c {# d #}\n  {# e #}\nf\r\n\n",
    "  {%+ if 1 +%}\n a {{- ' b ' -}} \n c {%- endif -%}  d "
    "{{ 1 }}\n  {{ 2 }} {% if 1 %}e{% endif %}",
    "{% raw %}\n{{ a }} {% endraw %}\nb {%- raw -%} {# c #} {%- endraw -%} d",
    r"""{{ '\\' "\"}}" '\d\u00e9\x41\n\'' }}{{ {'a': {'b': 1}}}}""",
    "{{ [[1, 2]].0.1 }}{{ 1_000 + 1e3 }}",
    "{% set a = 1 %}{% for n in [1, 2] %}{{ a }}{{ b }}{% set a = n + 5 %}{% set b = 9 %}"
    "{% endfor %}{{ a }}{% if 1 %}{% set c = 3 %}{% endif %}{{ c }}",
    "{% for n in range(9) if n is odd %}{% if n == 3 %}{% continue %}{% elif n > 6 %}{% break %}"
    "{% endif %}{{ loop.index }}{{ loop.revindex }}{{ loop.previtem }}{{ loop.nextitem }}"
    "{{ loop.cycle('a', 'b') }}{{ loop.last }}{{ loop.length }};{% endfor %}",
    "{% for n in x %}a{% else %}b{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{% endfor %}",
    "{% set s = namespace({'a': 1}, b=[]) %}{% for n in 'ab' %}{% set s.b = s.b + [n] %}"
    "{% endfor %}{{ s.a }}{{ s.b }}{{ s.c is defined }}{% set a, b = 1, 2 %}{{ b, a }}",
    "{% macro m(a, b=a ~ '!') %}{{ a }}{{ b }}{{ top }}{{ inner }}{{ varargs }}{{ kwargs }}"
    "{% endmacro %}{% set top = 7 %}{% for inner in [1] %}{{ m(1) }}{{ m(*[1, 2, 3], **{'z': 4}) }}"
    "{% endfor %}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(3) | length }}",
    "{% macro m() %}<{{ caller(1) }}>{% endmacro %}{% call(n) m() %}{{ n }}{% endcall %}",
    "{% set a | upper %} b{% endset %}{% filter trim | replace('B', 'c') %}{{ a }}{% endfilter %}",
    "{% with a = 1, b = 2 %}{{ a + b }}{% endwith %}{{ a }}"
    "{% set j = joiner('-') %}{{ j() }}{{ j() }}",
    "{% generation %}{% set a = 1 %}b{% endgeneration %}{{ a }}",
    "{{ 1 + 2 * 3 ** 2 }} {{ -2 ** 2 }} {{ 'a' ~ 1 * 2 }} {{ not 1 in [2] }} {{ 1 < 2 < 2 }}"
    " {{ 'a' + 'b' | upper }} {{ -1 | abs }} {{ 1 if 0 else 2 if 0 }} {{ 0 or x or none }}",
    "{{ '%s|%5s|%-5s|%.1s|%r|%d|%03d|%+.2f|%x|%e|%g|%%' "
    "% (none, 'é', 1, 'ab', 'a', 2.7, -4, 1, 255, 1, 0.5) }}",
    "{{ '%(a)s' % {'a': [1]} }} {{ '%s' % [1, 2] }} {{ '%s-%s' | format(1, 2) }}",
    "{{ '{}|{:>4}|{:*^6}|{!r}|{:.2f}|{:,}|{:04d}|{:.0%}|{{}}'"
    ".format(none, 'é', 1, 'a', 1, 1234567, -3, 0.5) }}",
    "{{ '%c%c%o' % (233, 'a', 8) }}",
    "{{ '{1}{0}{a[b]}'.format(1, 2, a={'b': 3}) }}",
    r"""{{ [1.0, 1e16, 1e-5, 0.1 + 0.2, "it's", 'a"\'', '\t\x00\x7f\xa0é\u200b'] }}""",
    """{{ [(1,), {1: none}] }}""",
    "{{ {'b': [1.0, {}], 'a': 'é😀<', 1: none} | tojson(indent=2) }}"
    "{{ {'b': 'é😀', 'a': ()} | tojson(ensure_ascii=true, sort_keys=true, "
    "separators=(',', ':')) }}",
    "{{ '<' + ('>' | safe) }}{{ '<' ~ ('>' | safe) }}{{ '<' | e | e }}",
    "{{ {'items': 1}['items'] }}{{ {'items': 1}.items is number }}{{ {}['items'] is defined }}",
    "{{ 'yes' if [0] | select }}{{ 3 is divisibleby 3 }}{{ 1 is in [1] }}"
    "{{ 1 is not sameas true }}",
    *("{{ x.y }}", "{{ x + 1 }}", "{{ [].append(1) }}", "{{ '%s' % (1, 2) }}", "{{ 'a' + none }}"),
    *("{% if 1 %}", "{{ 1", "{# a", "{% endif %}", "{{ 1 | unheard }}", "{% set a.b = 1 %}"),
]

STRINGS = ["''", "'a'", "' Ab c,,é\\n'", "'a,b'", "'ßx y-z'", "'12'", "'\\x1c a\\r\\nb\\n\\nc'"]
NUMBERS = ["0", "1", "2", "7", "-1", "-3", "2.5", "1.0", "true"]
LISTS = ["[]", "[2, 1, 2]", "['b', 'A', 'a']", "(1, 'a')", "[{'a': 2}, {'a': 1, 'b': none}]"]
OTHERS = ["none", "x", "{}", "{'b': 1, 'a': 'c'}"]


def forms(pattern: str, words: str) -> list[str]:
    return [pattern.format(word) for word in words.split()]


# In a form, S stands for a string, N for a number, L for a list, and V for any value.
FORMS = [
    "V not in V",
    *forms("N {} N", "+ - * / // % < >="),
    *forms("V {} V", "+ ~ == != in and or"),
    *forms(
        "{}",
        """S*2 L*2 S<S V[-1] V[1] V['a'] V.a S[1:] L[:-1] S[::-1] S[-3:7:2] L[7:0:-1] '%s'%V
        S|indent(2) S|indent('>',true,true) S|int S|float S|truncate(5,leeway=0) N|int N|abs N|round
        N|round(1,'ceil') N|float L.count(2) L.index(1) {'a':V}.get(S,N) range(7,0,-3)|list""",
    ),
    *forms(
        "S.{}",
        """upper() lower() title() capitalize() casefold() strip() lstrip(S) rstrip(S)
        split() split(',') split(none,1) split(S,1) rsplit(',',1) rsplit(none,1) splitlines()
        splitlines(true) partition(',') rpartition(S) find(S) find('c',2) rfind(',') index('a')
        count(',') replace(S,S) replace(',','',1) startswith(S) endswith(('a','b')) join(L)
        startswith('b',2) removeprefix('a') removesuffix('b') zfill(4) center(7,'*') center(6)
        ljust(4) rjust(4,'0') isdigit() isalpha() isalnum() isspace() islower() isupper()""",
    ),
    *forms(
        "V|{}",
        """length string trim upper title capitalize list first last tojson default(1)
        default(1,true) join(',') items|list reverse|list dictsort replace('a',1) wordcount
        select|list reject('string')|list map('string')|list""",
    ),
    *forms(
        "L|{}",
        """sort sort(reverse=true) sort(attribute='a') unique|list min max sum
        map(attribute='b',default=0)|list selectattr('a','>',1)|list rejectattr('b','defined')|list
        join(attribute='a') batch(2,0)|list""",
    ),
    *forms(
        "V is {}",
        """defined none string number integer float boolean mapping iterable sequence
        true false lower""",
    ),
]


def random_expression(rng: random.Random, depth: int) -> str:
    def operand(letter: str) -> str:
        if letter == "V" and depth > 0 and rng.random() < 0.5:
            return f"({random_expression(rng, depth - 1)})"
        pools = {"S": STRINGS, "N": NUMBERS, "L": LISTS, "V": STRINGS + NUMBERS + LISTS + OTHERS}
        return f"({rng.choice(pools[letter])})" if letter in pools else letter

    return "".join(map(operand, rng.choice(FORMS)))


def render(template: str) -> str | None:
    try:
        texts, _ = render_jinja_template([[]], chat_template=template)
    except Exception:
        return None
    return str(texts[0])


def goldens(count: int) -> dict[str, str | None]:
    rng = random.Random(0)
    expressions = (random_expression(rng, depth=1) for _ in range(count))
    templates = [*TEMPLATES, *(f"{{{{ [{expression}] }}}}" for expression in expressions)]
    return {template: render(template) for template in templates}


if __name__ == "__main__":
    GOLDENS.write_text(json.dumps(goldens(RANDOM_EXPRESSIONS), indent=0) + "\n")
