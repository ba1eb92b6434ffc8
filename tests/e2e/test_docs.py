"""Holds the manual to the program: its flags, options, commands, routes, files and links.

Code that starts with a flag is ours. Another program's flag is written after that program's name,
as in `mpirun --bind-to none`.
"""

import functools
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.processes import ROOT, Server, only_error, run

README = ROOT / "README.md"
COMMANDS_PAGE = ROOT / "docs/commands.md"
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SHARED_SECTION = "flags-of-the-commands-that-load-a-model"
# Our other programs, and the page of each.
TOOLS = {
    "cluster/launch": "cluster.md",
    "cluster/test-cluster": "cluster.md",
    "cluster/scaling.py": "scaling.md",
    "scripts/gpu-report": "gpu.md",
    "scripts/compare.py": "performance.md",
}

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SPAN = re.compile(r"`([^`]+)`")
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(text):
    return FENCE.sub("", text)


def spans(text):
    return [" ".join(span.split()) for span in SPAN.findall(prose(text))]


def shell_lines(text):
    for language, block in FENCE.findall(text):
        lines = block.replace("\\\n", " ").splitlines()
        if language == "sh":
            yield from lines
        elif language == "console":
            yield from (line[2:] for line in lines if line.startswith("$ "))


def bare_flags(text):
    return {flag for span in spans(text) if span[0] == "-" for flag in FLAG.findall(span)}


@dataclass
class Section:
    heading: str
    text: str  # up to the next heading of any level


def sections(page):
    """By GitHub's anchors."""
    _, *parts = re.split(r"^#+ (.*)\n", prose(page.read_text()), flags=re.MULTILINE)
    found = {}
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        anchor = first = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{first}-{repeats}"
        found[anchor] = Section(heading, text)
    return found


def links(page, text):
    """The file and the anchor of each relative link or image."""
    for target in re.findall(r"\]\(([^)\s]+)\)", SPAN.sub("", prose(text))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@functools.cache
def help_of(program):
    """Of a subcommand, of a tool, or with an empty name of `sfi` itself."""
    if program in TOOLS:
        python = [sys.executable] if program.endswith(".py") else []
        return subprocess.check_output([*python, ROOT / program, "--help"], text=True)
    result = run(*program.split(), "--help")
    assert result.returncode == 0, result.stderr
    return result.stdout


def subcommands():
    found = re.findall(r"^  (\w+)  ", help_of("").lower().split("subcommands:")[1], re.MULTILINE)
    assert "serve" in found
    return found


def flags_of(program):
    """Short and long, but not those that a description only mentions."""
    text = help_of(program)
    listed = re.findall(r"^ {2,12}(-[\w-]+(?:, *-[\w-]+)*)", text, re.MULTILINE)
    in_usage = re.findall(r"\[(--[\w-]+)", text)
    return {"--help", *re.findall(r"-[\w-]+", " ".join(listed + in_usage))}


def long_flags_of(program):
    return {flag for flag in flags_of(program) if flag.startswith("--")} - {"--help"}


def commands_of(section):
    return re.findall(r"`sfi (\w+)`", section.heading)


def test_every_flag_is_in_its_commands_section_or_one_that_it_links_to():
    manual = sections(COMMANDS_PAGE)
    missing = {}
    for command in subcommands():
        (own,) = (section for section in manual.values() if command in commands_of(section))
        texts = [own.text]
        if "--max-context" in flags_of(command):
            texts.append(manual[SHARED_SECTION].text)
        for page, anchor in links(COMMANDS_PAGE, own.text):
            if page.exists():
                texts.append(sections(page)[anchor].text if anchor else page.read_text())
        missing[command] = long_flags_of(command).difference(*map(bare_flags, texts))
    assert not any(missing.values()), missing


def test_a_commands_section_names_only_its_flags():
    for anchor, section in sections(COMMANDS_PAGE).items():
        commands = ["serve"] if anchor == SHARED_SECTION else commands_of(section)
        assert not bare_flags(section.text).difference(*map(flags_of, commands)), anchor


@pytest.mark.parametrize("tool", TOOLS)
def test_every_flag_of_a_tool_is_on_its_page(tool):
    flags = long_flags_of(tool)
    assert flags
    assert not flags - set(FLAG.findall((ROOT / "docs" / TOOLS[tool]).read_text()))


@each_page
def test_every_flag_that_a_page_names_exists(page):
    tools = [tool for tool, name in TOOLS.items() if name == page.name]
    assert not bare_flags(page.read_text()).difference(*map(flags_of, ["", *subcommands(), *tools]))


def program_named(word, is_first):
    """What `word` starts, if that is ours. Further on in a line, a plain `sfi` may be a user."""
    if word.endswith(("build/sfi", "bin/sfi", "/sfi.sbatch")) or (is_first and word == "sfi"):
        return ""
    aliases = {"sfi-launch": "cluster/launch", "scripts/serve": "serve"}
    return word if word in TOOLS else aliases.get(word)


def faults_in(line):
    """Follows each command in `line` from program to program, as from mpirun to `sfi serve`."""
    unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "TEXT", line).split(" #")[0]
    for command in re.split(r"&&|[|;]", unquoted):
        program = None
        for index, word in enumerate(command.split()):
            if program is None:
                program = program_named(word, index == 0)
            elif (program, word) == ("cluster/scaling.py", "--"):
                program = "bench"
            elif re.match(r"--?[a-z]", word):
                if word.split("=")[0] not in flags_of(program):
                    yield f"{program or 'sfi'} has no {word}: {line}"
            elif program in ("", "cluster/launch") and word in subcommands():
                program = word
            elif program == "" and not word.isupper():
                yield f"sfi has no command {word}: {line}"


@each_page
def test_every_command_on_a_page_has_its_flags(page):
    text = page.read_text()
    assert not [fault for line in (*shell_lines(text), *spans(text)) for fault in faults_in(line)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("scripts/mpirun -np 2 --tag-output build/sfi serve --gap 3", "serve has no --gap"),
        ("true && sfi serv", "no command serv"),
        ("scripts/serve --ranks=2 | sort --unique", "serve has no --ranks"),
        ("sfi-launch --port 1 serve --port 1", "launch has no --port"),
        ("ssh node1 cluster/launch --tcp check --tcp", "check has no --tcp"),
        ("sbatch --nodes 2 /usr/share/sfi/sfi.sbatch batch -x '--y'", "batch has no -x"),
        ("scripts/python cluster/scaling.py --out x -- --out x", "bench has no --out"),
    ],
)
def test_a_wrong_command_is_caught(line, words):
    (fault,) = faults_in(line)
    assert words in fault


def test_the_options_are_those_that_the_program_takes():
    refusal = only_error(run("serve", "--selector", '{"none_such": 0}'))
    table = sections(ROOT / "docs/algorithm.md")["options"].text
    documented = re.findall(r"^\| `(\w+)` ", table, re.MULTILINE)
    assert documented == refusal.split("the options are ")[1].split(", ")


@pytest.fixture(scope="module")
def routes(probe_model):
    with Server(probe_model) as server:
        paths = server.get("/openapi.json")["paths"]
    return {(method.upper(), path) for path, methods in paths.items() for method in methods}


def routes_in(text):
    found = (re.match(r"(GET|POST|PUT|PATCH|DELETE) (/[^ ?]*)", span) for span in spans(text))
    return {route.groups() for route in found if route}


def test_every_route_has_a_row_in_a_table(routes):
    text = "".join(page.read_text() for page in PAGES)
    first_cells = re.findall(r"^\|([^|]*)\|", text, re.MULTILINE)
    assert not routes - routes_in(" ".join(first_cells))


@each_page
def test_every_route_that_a_page_names_is_served(page, routes):
    def is_served(method, path):
        return any(
            method in (None, own_method) and re.fullmatch(own.replace("{id}", "[^/]+"), path)
            for own_method, own in routes
        )

    text = page.read_text()
    paths = re.findall(r"(?:[`\"]|:8000)(/v1/[\w/{}$-]+)", text)
    named = routes_in(text) | {(None, path) for path in paths}
    assert not [route for route in named if not is_served(*route)]


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert not [
        f"{target}#{anchor}"
        for target, anchor in links(page, page.read_text())
        if not target.exists() or (anchor and anchor not in sections(target))
    ]


@each_page
def test_every_file_of_ours_that_a_page_names_exists(page):
    text = page.read_text()
    words = {Path(word) for code in (*shell_lines(text), *spans(text)) for word in code.split()}
    ours = {path.name for path in ROOT.glob("*/") if not path.name.startswith(("build", ".git"))}
    named = [path for path in words if len(path.parts) > 1 and path.parts[0] in ours]
    assert not [path for path in named if not any(ROOT.glob(str(path)))]


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links(README, sections(README)["manual"].text)}
    assert not set(PAGES) - listed - {README}
