"""Conversations come out of our chat templates as they do from transformers'."""

import json
import subprocess

import pytest
from transformers import AutoTokenizer

from harness import SAMPLE, build_probe

# Each uses the constructs of one family's template.
TEMPLATES = {
    "llama3": r"""{{- bos_token }}
{%- if not day is defined %}{%- set day = "some day" %}{%- endif %}
{%- set preamble = "" %}
{%- if messages[0]['role'] == 'system' %}
    {%- set preamble = messages[0]['content']|trim %}
    {%- set messages = messages[1:] %}
{%- endif %}
{#- The tools come before the first turn. #}
{{- "<head>" + day + "\n\n" + preamble }}
{%- if tools is not none %}
    {%- for offer in tools %}{{- offer | tojson(indent=4) }}{{- "\n" }}{%- endfor %}
{%- endif %}
{%- for turn in messages %}
    {%- if 'tool_calls' in turn and turn.tool_calls|length == 1 %}
        {%- for name, value in turn.tool_calls[0].function.arguments | items %}
            {{- name + '=' + value | tojson }}{{ ", " if not loop.last }}
        {%- endfor %}
    {%- elif turn.content is mapping or turn.content is iterable and turn.role == "tool" %}
        {{- turn.content | tojson }}
    {%- else %}
        {{- '<' + turn['role'] + '>\n' + turn['content'] | trim + eos_token }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}
""",
    "qwen3": r"""{%- set state = namespace(searching=true, question=messages|length - 1) %}
{%- for turn in messages[::-1] %}
    {%- if state.searching and turn.role == "user" and not(turn.content.startswith('<r>')) %}
        {%- set state.searching = false %}
        {%- set state.question = (messages|length - 1) - loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- for turn in messages %}
    {%- set said = turn.content if turn.content is string else '' %}
    {%- set thought = said.split('</think>')[0].rstrip('\n').split('<think>')[-1].lstrip('\n') %}
    {%- if loop.index0 > state.question and '</think>' in said %}
        {{- '(' + thought.strip('\n') + ')' }}
    {%- endif %}
    {%- if loop.first or (messages[loop.index0 - 1].role != "tool") %}{{- turn.role }}{%- endif %}
    {{- ': ' + said.split('</think>')[-1].lstrip('\n') + '\n' }}
    {%- for call in turn.tool_calls %}{{- call.function.arguments | tojson }}{%- endfor %}
{%- endfor %}
{%- if enable_thinking is defined and enable_thinking is false %}quick{%- endif %}""",
    "mistral": r"""{%- set questions = messages | selectattr("role", "equalto", "user") | list %}
{%- set count = namespace() %}{%- set count.turns = 0 %}
{%- for turn in messages if turn.role in ["user", "assistant"] and turn.tool_calls is undefined %}
    {%- if (turn.role == "user") != (count.turns % 2 == 0) %}
        {{- raise_exception("out of turn") }}
    {%- endif %}
    {%- set count.turns = count.turns + 1 %}
{%- endfor %}
{%- for turn in messages %}
    {%- if tools is not none and (turn == questions[-1]) %}
        {%- for key, value in tools[0].function.items() if key != "name" %}
            {{- '"' + key + '": ' + (value if value is string else value|tojson) }}
        {%- endfor %}
    {%- endif %}
    {%- if turn.tool_calls is defined and turn.tool_calls is not none %}
        {%- set dumped = turn.tool_calls[0].function|tojson %}{{- dumped[:-1] + "}}" }}
    {%- endif %}
    {{- "[" + turn["role"]|upper + "] " + turn.content|string + eos_token}}
{%- endfor %}""",
    "python": r"""{%- for turn in messages %}
    {{- '%s said %r' % (turn.role.title(), turn.content) }}{{ ' {:>3}|'.format(loop.index) }}
    {{- turn.content[1:3] }}{{ turn.content.find('?') }}{{ turn.content.rsplit(none, 1) }}
    {{- turn.reasoning_content }}{{ turn.get('tool_calls') }}{{ pad_token is defined }}
{%- endfor %}""",
    "deepseek": (
        "{% set s = namespace(after_tool=false, rules='') %}{%- for m in messages %}"
        "{%- if m['role'] == 'system' %}{% set s.rules = s.rules + m['content'] %}{%- endif %}"
        "{%- endfor %}{{bos_token}}{{s.rules}}{%- for m in messages -%}"
        "{%- if m['content'] is none %}{% continue %}{% endif %}{% set said = m['content'] %}"
        "{% if '</think>' in said %}{% set said = said.split('</think>', 1)[1] %}{% endif %}"
        "{% generation %}{{'<\uff5c' + m['role'] + '\u2581turn\uff5c>' + '\n' + said}}"
        "{% endgeneration %}{{'!' if s.after_tool}}{%- set s.after_tool = m['role'] == 'tool' -%}"
        "{%- endfor -%}"
    ),
}


def turns(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]


FORECAST = {
    "name": "forecast",
    "description": "The weather <today> & tomorrow, in \u00b0C",
    "parameters": {"type": "object", "properties": {"town": {"type": "string"}}, "required": []},
}
CALL = {"function": {"name": "forecast", "arguments": {"town": "Troms\u00f8", "days": 2}}}
CONVERSATIONS = [
    {"messages": turns("Hello")},
    {"messages": turns(" Caf\u00e9?\n", "\u662f\u7684 {{ x }} \\n ", "", "Fine.")},
    {
        "messages": [
            {"role": "system", "content": "Be brief. "},
            *turns("Why?", "<think>\nHm.\n</think>\n\nSo.", "And?", "<think>\n\u00c9h\n</think>No"),
        ]
    },
    {
        "tools": [{"type": "function", "function": FORECAST}],
        "messages": [
            *turns("Will it snow?"),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": 'Says "yes"'},
            {"role": "assistant", "content": "It will."},
        ],
    },
    {"messages": [*turns("A\r\nB"), {"role": "assistant", "content": "C", "reasoning": "D"}]},
]


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return build_probe("chat", tmp_path_factory.mktemp("probe"))


def assert_same_texts(probe, folder, conversations=CONVERSATIONS):
    reference = AutoTokenizer.from_pretrained(folder)
    ours = subprocess.check_output([probe, folder], input=json.dumps(conversations), text=True)
    assert json.loads(ours) == [
        reference.apply_chat_template(row["messages"], tools=row.get("tools"), tokenize=False)
        for row in conversations
    ]


@pytest.mark.parametrize("family", [*TEMPLATES, "named"])
def test_constructs(family, probe, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SAMPLE, bos_token="<s>", eos_token="</s>")
    named = {"default": TEMPLATES["qwen3"], "tool_use": TEMPLATES["llama3"]}
    tokenizer.chat_template = TEMPLATES.get(family, named)
    tokenizer.save_pretrained(tmp_path)
    assert_same_texts(probe, tmp_path)


def test_nulls_reach_the_template(probe, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SAMPLE)
    tokenizer.chat_template = "{{ messages }}{{ tools | tojson }}{{ messages[1].content is none }}"
    tokenizer.save_pretrained(tmp_path)
    call = {"role": "assistant", "content": None, "name": None, "tool_calls": [CALL]}
    tools = [FORECAST | {"default": None, "scale": 1.0}]
    assert_same_texts(probe, tmp_path, [{"messages": [*turns("Snow?"), call], "tools": tools}])


def test_published_template(probe, smollm2):
    assert_same_texts(probe, smollm2)
