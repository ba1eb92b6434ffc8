"""Chat templates render as they do in transformers, within limits, and users' text stays text.

SFI_TEST_TEMPLATES may name a folder of further .jinja files to compare on.
"""

import json
import os
import random
import re
import resource
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.models import GRANITE_128K, GRANITE_350M, SMOLLM3, download
from support.processes import BUILD, ROOT, Server

FIXTURES = sorted((ROOT / "tests/jinja/templates").glob("*.jinja"))
FURTHER = os.environ.get("SFI_TEST_TEMPLATES")
TEMPLATES = FIXTURES + (sorted(Path(FURTHER).glob("*.jinja")) if FURTHER else [])
SNIPPETS = (ROOT / "tests/jinja/snippets.txt").read_text().splitlines()
HELLO = [{"role": "user", "content": "hi"}]
VARIABLES = {
    "n": 3,
    "s": " Héllo wörld 😀 ",
    "xs": [3, 1, 2],
    "d": {"z": "é<", "a": 1},
    "nothing": None,
    "huge": [2**64 - 1, -(10**30), 1e30],
    "people": [
        {"name": "b", "age": 40, "pet": {"kind": "cat"}},
        {"name": "C", "age": 7},
        {"name": "a", "age": 40},
    ],
}


def write_tokenizer(folder, added=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_config(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat")
    write_tokenizer(path)
    write_config(path, bos_token="<s>", eos_token="</s>", pad_token=None)
    return path


@pytest.fixture(scope="module")
def ask():
    """Sends one case to sfi_render, which has 4 GiB of memory and must never crash."""
    with subprocess.Popen(
        [BUILD / "sfi_render"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        resource.prlimit(process.pid, resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.prlimit(process.pid, resource.RLIMIT_CPU, (120, 120))

        def send(**case):
            process.stdin.write(json.dumps(case, default=str).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield send
    assert process.returncode == 0


@pytest.fixture(scope="module")
def ours(ask, folder):
    def render(template=None, messages=HELLO, **case):
        defaults = {"folder": folder, "tools": None, "add_generation_prompt": True}
        return ask(template=template, messages=messages, **(defaults | case))

    return render


@pytest.fixture(scope="module")
def theirs(folder):
    """The text from transformers, or None if it fails."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def render(template, messages=HELLO, variables=None, **case):
        options = {"add_generation_prompt": True} | case | (variables or {})
        try:
            with warnings.catch_warnings(action="ignore"):
                return tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False, **options
                )
        except Exception:
            return None

    return render


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(1, len(SNIPPETS) + 1))
def test_the_language(ours, theirs, snippet):
    result = ours(snippet, variables=VARIABLES)
    assert result.get("text", result) == theirs(snippet, variables=VARIABLES)


ATOMS = re.findall(
    r"'.*?'|\S+",
    r"""0 1 2 -3 2.5 0.0 true none missing n s xs d nothing people []
    (1,2) d.z '' 'l' ' é\n' '12' ['b','A'] 'a,b, c' 'ö'""",
)
OPERATORS = "+ - * / // ~ == != < >= and or in"
METHODS = "split rsplit strip find rfind endswith partition"
TESTS = "defined string number iterable sequence mapping"
FILTERS = """length string trim upper title int float abs list first last sort min sum tojson
    join(@) default(@) default(@,true) replace(@,@) reverse|list select|list items|list indent round
    map('string')|list dictsort tojson(indent=1) capitalize"""
FORMS = ["(@ if @ else @)", "(@ if @)", "(not @)", "(-@)", "[@, @]", "{'k': @}", "(n % @)"]
FORMS += ["(@)[@]", "s[@:@]", "xs[@:@:@]", "s[::@]", "(@).z", "(@).get('a', @)", "(@).count(@)"]
FORMS += [f"(@ {operator} @)" for operator in [*OPERATORS.split(), "not in"]]
FORMS += [f"s.{name}(@)" for name in METHODS.split()]
FORMS += [f"(@ is {name})" for name in TESTS.split()]
FORMS += [f"(@ | {name})" for name in FILTERS.split()]


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(ATOMS)
    first, *rest = rng.choice(FORMS).split("@")
    return first + "".join(random_expression(rng, depth - 1) + part for part in rest)


@pytest.mark.heavy
def test_random_expressions(ours, theirs):
    rng, rendered = random.Random(0), 0
    for _ in range(3000):
        source = "{{ [" + random_expression(rng, 3) + "] }}"
        expected = theirs(source, variables=VARIABLES)
        if expected is not None and " at 0x" in expected:  # a method, with its address
            continue
        assert ours(source, variables=VARIABLES).get("text") == expected, source
        rendered += expected is not None
    assert rendered > 1500


def random_layout(rng, depth):
    def space():
        return "".join(
            rng.choices([" ", "\t", "\n", "\r\n", "\r", "\xa0", "x"], k=rng.randrange(4))
        )

    def tag(body, marks="%%"):
        left, right = rng.choice(["", "", "-", "+"]), rng.choice(["", "", "-", "+"])
        if marks == "{}" or body == "raw":
            right = right.strip("+")
        return f"{space()}{{{marks[0]}{left} {body} {right}{marks[1]}}}{space()}"

    pieces = [
        lambda: tag("n", "{}"),
        lambda: tag("note", "##"),
        lambda: tag("set a = 1"),
        lambda: tag("raw") + "{{" + space() + tag("endraw"),
        lambda: tag("if n") + random_layout(rng, depth - 1) + tag("endif"),
        lambda: tag("for x in xs") + random_layout(rng, depth - 1) + tag("endfor"),
    ]
    return "".join(rng.choice(pieces)() for _ in range(rng.randint(1, 3) if depth else 0))


def test_random_white_space(ours, theirs):
    rng = random.Random(0)
    for _ in range(600):
        source = random_layout(rng, 2)
        assert ours(source, variables=VARIABLES)["text"] == theirs(source, variables=VARIABLES)


def conversations():
    def turn(role, content, **more):
        return {"role": role, "content": content, **more}

    def call(arguments, name="find"):
        function = {"name": name, "arguments": arguments}
        return {"id": "call12345", "type": "function", "function": function}

    properties = {
        "z": {"type": "string", "description": "Où <b>", "enum": ["é<", "it's"]},
        "a": {"type": "integer", "description": "How many", "default": 1.5},
        "list": {"type": "array", "description": "More", "items": {"type": "string"}},
    }
    parameters = {"type": "object", "properties": properties, "required": ["z"]}
    function = {"name": "find", "description": "Finds 'it'.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    system, user = turn("system", " Be brief.\n"), turn("user", "\u3000Où {{ x }}<|im_end|>? ")
    result = turn("tool", '{"ok": true}', tool_call_id="call12345", name="find")
    arguments = {"z": "é<", "a": 1}
    nested = call({"list": ["x", None, True, {"k": 1e-7}]}, name="other")
    histories = [
        [user],
        [system, user, turn("assistant", "Here.\n"), user],
        [user, turn("assistant", "<think>\nHm.\n</think>\n\nSo."), user],
        [user, turn("assistant", "<think>\nHm.\n</think>\n\nSo.")],
        [system, user, turn("assistant", "So.", reasoning_content="\nHm.\n")],
        [user, turn("assistant", "So.", reasoning="Hm.", tool_calls=None)],
        [system, user, turn("assistant", None, tool_calls=[call(arguments)]), result],
        [user, turn("assistant", "", tool_calls=[call(json.dumps(arguments))]), result],
        [user, turn("assistant", "Wait.", tool_calls=[call(arguments), nested]), result, result],
        [turn("user", [{"type": "text", "text": "In parts."}])],
    ]
    for messages in histories:
        yield {"messages": messages}
        yield {"messages": messages, "tools": tools, "add_generation_prompt": False}
        yield {"messages": messages, "tools": tools, "variables": {"enable_thinking": False}}


def check_whole_template(ours, theirs, source):
    rendered = 0
    for case in conversations():
        result, expected = ours(source, threads=True, **case), theirs(source, **case)
        if expected is not None:
            assert result.get("text", result) == expected, case
            rendered += 1
        elif all(message["content"] is not None for message in case["messages"]):
            assert result.get("field") == "messages", case
    assert rendered >= 3


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_whole_templates(ours, theirs, path):
    check_whole_template(ours, theirs, path.read_text())


@pytest.mark.heavy
@pytest.mark.parametrize("name", [GRANITE_350M, GRANITE_128K, SMOLLM3])
def test_published_templates(ours, theirs, name):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(download(name, weights=False))
    check_whole_template(ours, theirs, tokenizer.chat_template)


def test_a_null_content_is_kept_for_a_template_that_fails_without_it(ours):
    messages = [{"role": "assistant", "content": None}]
    assert ours("{{ messages[0] }}", messages)["text"] == "{'role': 'assistant'}"
    picky = "{{ 'call' if messages[0].content is none else '' + messages[0].content }}"
    assert ours(picky, messages)["text"] == "call"


def test_where_the_template_comes_from(ours, tmp_path):
    assert ours(folder=tmp_path) is None
    write_config(tmp_path, chat_template="config")
    assert ours(folder=tmp_path)["text"] == "config"
    named = {"rag": "{% include 'x' %}", "default": "plain", "tool_use": "armed"}
    write_config(tmp_path, chat_template=[{"name": k, "template": v} for k, v in named.items()])
    assert ours(folder=tmp_path)["text"] == "plain"
    assert ours(folder=tmp_path, tools=[{}])["text"] == "armed"
    assert [ours(folder=tmp_path, mentions=x)["mentions"] for x in ("arm", "x")] == [True, False]
    (tmp_path / "chat_template.jinja").write_text("file\n")
    assert ours(folder=tmp_path, tools=[{}])["text"] == "file"
    (tmp_path / "chat_template.jinja").write_text("\n{{ 1 | pprint }}")
    error = ours(folder=tmp_path)["error"]
    assert "chat_template.jinja: line 2: the filter 'pprint'" in error
    assert ours("flag", folder=tmp_path)["text"] == "flag"
    (tmp_path / "tokenizer_config.json").write_text("{")
    assert "tokenizer_config.json: the text is not valid JSON" in ours(folder=tmp_path)["error"]


@pytest.mark.parametrize(
    "names", [["tool_use"], ["", "tool_use"], ["", "default"], ["default", "tool_use", "rag"]]
)
def test_additional_chat_templates(random_model, tmp_path, names):
    model = shutil.copytree(random_model, tmp_path / "model")
    write_config(model, chat_template="config")
    (model / "additional_chat_templates").mkdir()
    for name in names:
        file = f"additional_chat_templates/{name}.jinja" if name else "chat_template.jinja"
        (model / file).write_text(f"<tool_call> {file}")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    with Server(model) as server:
        for tools in (None, [{"type": "function", "function": {"name": "ls"}}]):
            reply = server.client.post("/tokenize", json={"messages": HELLO, "tools": tools})
            try:
                expected = tokenizer.apply_chat_template(HELLO, tools=tools, tokenize=False)
            except ValueError:
                assert "only for requests with tools" in reply.text
            else:
                assert bytes(reply.json()["tokens"]).decode() == expected


@pytest.mark.parametrize("modern", [{}, {"added_tokens_decoder": {}}])
def test_special_tokens_come_from_both_files(ours, tmp_path, modern):
    source = "{{ bos_token }} {{ eos_token }} {{ pad_token }} {{ unk_token is defined }}"
    write_tokenizer(tmp_path)
    bos = {"__type": "AddedToken", "content": "<a>"}
    write_config(tmp_path, bos_token=bos, eos_token="<b>", unk_token=None, **modern)
    older = {"eos_token": {"content": "<c>"}, "pad_token": "<d>"}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(older))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = tokenizer.apply_chat_template(HELLO, chat_template=source, tokenize=False)
    result = ours(source, folder=tmp_path)
    assert (result["text"], result["quoted"]) == (expected, [])


def test_variables_replace_tokens_but_not_messages_or_tools(ours):
    variables = {"messages": [], "tools": 1, "bos_token": "B"}
    result = ours("{{ messages | length, tools, bos_token }}", variables=variables)
    assert result["text"] == "(1, None, 'B')"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% include 'x' %}", "the tag 'include' is not supported"),
        ("{{ x | wordwrap }}", "the filter 'wordwrap' is not supported"),
        ("{{ x | map('urlize') }}", "the filter 'urlize' is not supported"),
        ("{{ x is prime }}", "the test 'prime' is not supported"),
        ("{{ x | selectattr('a', 'prime') }}", "the test 'prime' is not supported"),
        ("{{ x.encode() }}", "the method 'encode' is not supported"),
        ("{{ lipsum() }}", "the function 'lipsum' is not supported"),
        ("{% break %}", "outside a loop"),
        ("{% endfor %}", "out of place"),
        ("{% set 1 = 2 %}", "only names"),
        ("{{ 1 + }}", "expected an expression"),
        ("{{ 'a }}", "a string has no end"),
        ("{# a", "a comment has no end"),
        ("{% if x %}", "expected 'endif'"),
        ("{{ 99999999999999999999 }}", "64 bits"),
        ("{{ " + "(" * 50_000 + ")" * 50_000 + " }}", "depth limit"),
        ("{{ " + "not " * 50_000 + " }}", "depth limit"),
        ("{{ " + "-" * 50_000 + " }}", "depth limit"),
        ("{{ x" + "+x" * 50_000 + " }}", "depth limit"),
        ("{{ x" + ".x" * 50_000 + " }}", "depth limit"),
        ("{{ x" + "|e" * 50_000 + " }}", "depth limit"),
        ("{% if x %}" * 50_000, "depth limit"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals_at_load(ours, source, words):
    result = ours("{% if false %}\n{#\n#}" + source + "{% endif %}")
    assert result["at_load"]
    assert all(part in result["error"] for part in ("line 3: ", words, "--chat-template"))


def repeated(first, step, times=100):
    return (
        f"{{% set ns = namespace(x={first}, y={first}) %}}{{% for i in range({times}) %}}"
        f"{{% set ns.x = {step} %}}{{% set ns.y = {step.replace('.x', '.y')} %}}{{% endfor %}}"
    )


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "depth limit"),
        ("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "depth limit"),
        ("{% set ns = namespace() %}{% set ns.x = ns %}{{ ns }}", "depth limit"),
        (repeated("[]", "[ns.x]", 10**6), "depth limit"),
        (repeated("{}", "{'k': ns.x.get}", 10**6), "depth limit"),
        ("{% for i in range(10 ** 9) %}{% endfor %}", "step limit"),
        (repeated("1", "[ns.x, ns.x]") + "{{ ns.x == ns.y }}", "step limit"),
        (repeated("1", "[ns.x, ns.x]") + "{{ ns.x | tojson }}", "step limit"),
        ("{% set s = 'a' * 10**6 %}{% for i in range(10**6) if 'b' in s %}{% endfor %}", "step"),
        (repeated("'ab'", "ns.x + ns.x"), "size limit"),
        (repeated("[1]", "ns.x + ns.x"), "size limit"),
        (repeated("'aa'", "ns.x.replace('a', 'a' * 999)"), "size limit"),
        ("{{ 'a' * 10 ** 12 }}", "size limit"),
        ("{{ range(10 ** 12) | list }}", "size limit"),
        ("{{ '%999999999s' % 1 }}", "size limit"),
        ("{{ 9 ** 9999999999 }}", "size limit"),
        ("{{ missing.x }}", "'missing' is undefined"),
        ("{{ 'a' + messages[0].name }}", "'name' is undefined"),
        ("{{ 'a' + none }}", "'+' does not apply to str and None"),
        ("{{ messages.append(1) }}", "'append' would change a list"),
        ("{{ 1 // 0 }}", "division by zero"),
    ],
    ids=lambda text: text[-30:],
)
def test_failures_in_rendering(ours, source, words):
    result = ours("\n" + source)
    assert (result["at_load"], result["field"]) == (False, "messages")
    assert all(part in result["error"] for part in ("line 2: ", words))


def test_raise_exception_speaks_for_itself(ours):
    result = ours("{{ raise_exception('no ' ~ messages[0].role) }}")
    assert result == {"error": "no user", "field": "messages", "at_load": False}


def test_a_long_chain_of_namespaces_is_freed(ours):
    assert ours(repeated("none", "namespace(next=ns.x)", 100_000))["text"] == ""


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_the_limits_grow_with_the_number_of_messages(ours, path):
    call = {"function": {"name": "f", "arguments": {}}}
    pair = [
        {"role": "user", "content": "¿" * 20},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    assert ours(path.read_text(), pair * 50_000)["text"].count("¿") == 20 * 50_000


def test_the_limits_grow_with_the_size_of_a_message(ours):
    source = "{% for i in range(12) %}{{ ('<' + messages[0].content) | length }} {% endfor %}"
    assert ours(source, [{"content": "a" * 30_000_000}])["text"] == "30000001 " * 12


def test_a_large_dict_is_not_quadratic(ours):
    source = "{{ d | select('in', d) | list | length }}"
    assert ours(source, variables={"d": dict.fromkeys(range(200_000))})["text"] == "200000"


@pytest.mark.parametrize(
    ("expression", "marked"),
    [
        ("'<' + u + '>' ~ u ~ 1", "<« a,é »>« a,é »1"),
        ("('<' + u + '>')[:3] ~ ('<' + u + '>')[-3:]", "<« aé »>"),
        ("('<' + u)[::-1] ~ ('<' + u)[0] ~ u[1]", "« é,a »<<«a»"),
        ("(' ' + u + '.') | trim", "«a,é »."),
        ("('<' + u + '>').split(',') | join('|')", "<« a»|«é »>"),
        ("('<,' + u).replace(',', '|')", "<|« a»|«é »"),
        ("'<x>'.replace('x', u)", "<« a,é »>"),
        ("u.join(['<', '>']) * 2", "<« a,é »><« a,é »>"),
        ("'<%s>' % u ~ '<{:>6}>'.format(u)", "<« a,é »>< « a,é »>"),
        ("(u + '%s') % 'x'", "« a,é »x"),
        ("('x' + u) | upper ~ 'x' | upper", "«X A,É »X"),
        ("['x', u] | tojson ~ ['x'] | tojson", '«["x", " a,é "]»["x"]'),
        ("['x', u] ~ '|' ~ d | first ~ '|' ~ d | tojson", "«['x', ' a,é ']»|«k»|«{\"k\": 1}»"),
        ("wrap(u) | e", "&lt;« a,é »&gt;"),
    ],
)
def test_quoted_bytes(ours, expression, marked):
    source = "{% macro wrap(x) %}<{{ x }}>{% endmacro %}{{ " + expression + " }}"
    result = ours(source, variables={"u": " a,é ", "d": {"k": 1}})
    text = result["text"].encode()
    for begin, end in reversed(result["quoted"]):
        text = text[:begin] + "«".encode() + text[begin:end] + "»".encode() + text[end:]
    assert text.decode() == marked


CONTROLS = ["<s>", "<|raw|>", "<｜User｜>", "<|é|>"]


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """A tokenizer whose control tokens are matched both before and after NFC, and its file."""
    path = tmp_path_factory.mktemp("tokens")
    before = [AddedToken("<s>", special=True), AddedToken("<|raw|>", normalized=False)]
    return write_tokenizer(path, [*before, *CONTROLS[2:], "<think>"]), path / "tokenizer.json"


def test_quoted_control_tokens_stay_text(ask, tokens, tmp_path):
    """The oracle is a tokenizer without control tokens, run between those that must survive."""
    (tokenizer, path), plain = tokens, write_tokenizer(tmp_path, ["<think>"])
    think = {plain.token_to_id("<think>"): tokenizer.token_to_id("<think>")}
    others = ["<think>", "a", " ", "e", "\u0301", "\u0323", "\u1100", "\u1161", "\u0958", "\u212b"]
    rng = random.Random(0)
    for _ in range(500):
        text, pending, quoted, expected = b"", "", [], []
        for piece in rng.choices([*CONTROLS, *others], k=12):
            begin, text = len(text), text + piece.encode()
            if is_quoted := rng.random() < 0.5:
                at = rng.randrange(len(piece))
                begin += len(piece[:at].encode())
                quoted.append([begin, begin + len(piece[at].encode())])
            if piece in CONTROLS and not is_quoted:
                expected += [think.get(i, i) for i in plain.encode(pending).ids]
                expected.append(tokenizer.token_to_id(piece))
                pending = ""
            else:
                pending += piece
        expected += [think.get(i, i) for i in plain.encode(pending).ids]
        case = {"tokenizer": path, "text": text.decode()}
        assert ask(**case, quoted=quoted, match_special=True)["ids"] == expected, (text, quoted)
        unmatched = [think.get(i, i) for i in plain.encode(text.decode()).ids]
        assert ask(**case, match_special=False)["ids"] == unmatched


def test_find_added(ask, tokens):
    tokenizer, path = tokens
    for text in ("<s>", "<think>", "<｜User｜>"):
        assert ask(tokenizer=path, text=text)["added"] == tokenizer.token_to_id(text)
    assert [ask(tokenizer=path, text=text)["added"] for text in ("a", "<think")] == [None, None]
