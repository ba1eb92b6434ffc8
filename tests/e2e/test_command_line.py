"""What a bad command line gets, and --help."""

import pytest

from support.processes import only_error, run


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nope"], "argument was not expected: nope. See `sfi --help`"),
        (["run", "--nope"], "argument was not expected: --nope. See `sfi run --help`"),
        (["run", "why", "is", "it"], "arguments were not expected: is it. See `sfi run --help`"),
    ],
)
def test_extra_arguments_are_named_in_order_after_one_prefix(args, message):
    assert only_error(run(*args)) == f"sfi: error: The following {message}"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["serve", "--bogus"], "--bogus"),
        (["serve", "--port", "99999"], "--port"),
        (["serve", "--budget", "-1"], "--budget"),
        (["serve", "--mode", "quick"], "sfi, exact and dense"),
        (["serve", "--selector", '{"alpah": 1}'], "alpah"),
        (["serve", "--selector", '{"prompt_rows": 9}', "--recent", 2], "prompt_rows"),
        (["serve", "--rope-scaling", "yarn"], "--rope-scaling is not valid JSON"),
        (["serve", "--port", 0, "--chat-template", "x\n{{ 1 | nope }}"], "line 2"),
        (["serve", "--port", 0, "--chat-template", "missing.jinja"], "missing.jinja"),
        (["serve", "--port", 0, "--state-dir", "/dev/null/state"], "--state-dir"),
        (["run", "--chat-template-kwargs", "[]", "x"], "must be an object"),
        (["run", "--temperature", "nan", "x"], "--temperature"),
        (["run", "--kv-device", "lots", "x"], "512MiB"),
        (["run", "--kv-device", "1K", "x"], "--kv-device"),
        (["run", "--kv-device", "999999G", "x"], "--kv-device"),
        (["run", "--max-context", 9000, "x"], "--rope-scaling"),
        (["run", "--max-context", 3, "four"], "too long: 4 tokens"),
        (["run", "--file", "missing.txt", "x"], "missing.txt"),
        (["run", ""], "empty"),
        (["bench", "--context", 10**6, "--kv-device", "8M", "--kv-disk", 0], "raise --kv-device"),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else "",
)
@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.heavy)])
def test_a_bad_command_line_gets_one_message(random_model, args, words, ranks):
    assert words in only_error(run(*args, "--model", random_model, ranks=ranks))


def test_help_and_version_print_once():
    assert run("serve", "--help", ranks=2).stdout.count("--min-gap") == 1
    assert run("--version").stdout.startswith("sfi ")
    assert "name a command" in only_error(run())
