"""`sfi batch`: its files, its order and its errors."""

import json

import pytest

from support.jobs import probe_body
from support.probe import make_case
from support.processes import only_error, run

CASE = make_case(300, 0)


def line(custom_id, **body):
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions"}
    return json.dumps(request | {"body": probe_body(CASE) | body}, ensure_ascii=False)


@pytest.fixture
def batch(probe_model, tmp_path):
    def run_on(content, *flags):
        (tmp_path / "in").write_bytes(content if isinstance(content, bytes) else content.encode())
        return run("batch", "--model", probe_model, "-i", "in", "-o", "out", *flags, cwd=tmp_path)

    return run_on


def results(folder):
    return [json.loads(text) for text in (folder / "out").read_text().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_people_save_them(batch, tmp_path, encoding, newline):
    content = newline.join([line("é"), "", line("b")]).encode(encoding)
    assert (
        batch(content, *(["--encoding", encoding] if encoding == "cp1252" else [])).returncode == 0
    )
    found = {r["custom_id"]: r["response"]["body"]["choices"][0]["text"] for r in results(tmp_path)}
    assert found == dict.fromkeys("éb", CASE["answer"])


def test_lines_that_share_a_prefix_run_together(batch, tmp_path):
    names = ["a1", "b1", "c1", "b2", "a2", "a3"]
    lines = [line(name, prompt=name[0] * 3000 + name, max_tokens=1) for name in names]
    batch("\n".join(lines), "--max-running", 1)
    assert [r["custom_id"] for r in results(tmp_path)] == sorted(names)


def test_an_answer_is_redone_when_its_request_or_model_changes(batch, random_model, tmp_path):
    batch(line("same") + "\n" + line("edited"))
    before = {r["custom_id"]: r for r in results(tmp_path)}
    respaced = json.dumps(json.loads(line("same")), separators=(",", ":"), sort_keys=True)
    batch(respaced + "\n" + line("edited", max_tokens=1))
    same, edited = results(tmp_path)
    assert (same, edited["response"]["body"]["usage"]["completion_tokens"]) == (before["same"], 1)
    assert json.loads((tmp_path / "out.replaced").read_text()) == before["edited"]
    again = run("batch", "--model", random_model, "-i", "in", "-o", "out", cwd=tmp_path)
    assert "of which 0 are finished" in again.stderr
    assert len(results(tmp_path)) == 2


def test_an_answer_is_redone_when_the_template_or_a_default_changes(batch, tmp_path):
    def finished(source, *flags):
        (tmp_path / "template").write_text(source)
        return (
            "of which 1 are finished"
            in batch(line("a"), "--chat-template", "template", *flags).stderr
        )

    assert [finished("x"), finished("x"), finished("y"), finished("y", "--mode", "sfi")] == [
        False,
        True,
        False,
        False,
    ]


def test_a_line_that_memory_cannot_hold_does_not_stop_the_rest(batch, tmp_path):
    private = line("long", prompt="x" * 50_000, prompt_cache_retention="in_memory")
    assert batch(private + "\n" + line("short"), "--kv-device", "8MiB").returncode == 0
    assert [r["response"]["status_code"] for r in results(tmp_path)] == [400, 200]


def test_results_with_no_digest_stay_finished(batch, tmp_path):
    batch(line("old"))
    (old,) = results(tmp_path)
    del old["request_digest"]
    (tmp_path / "out").write_text(json.dumps(old) + "\n")
    assert batch(line("old") + "\n" + line("new")).returncode == 0
    assert results(tmp_path)[:-1] == [old]


def test_it_fails_if_every_line_is_refused(batch, tmp_path):
    assert "every request was refused" in only_error(batch(line("bad", top_p=2)))
    assert results(tmp_path)[0]["response"]["status_code"] == 400


def test_a_refused_line_is_reported_and_tried_again(batch, tmp_path):
    assert "1 were refused" in batch(line("good") + "\n" + line("bad", top_p=2)).stderr
    first = {r["custom_id"]: r for r in results(tmp_path)}
    assert (first["bad"]["response"]["status_code"], first["bad"]["error"]["param"]) == (
        400,
        "body.top_p",
    )
    batch(line("good") + "\n" + line("bad"))
    good, mended = results(tmp_path)
    assert (good, mended["error"], mended["response"]["status_code"]) == (first["good"], None, 200)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no requests"),
        (line("a") + "\n{oops", "line 2 of in is not valid JSON"),
        (line("a") + "\n\n" + line("a"), "that of line 1"),
        ('{"url": "/v1/completions"}', "'custom_id' is required"),
        ("[1]", "must be an object"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused_before_any_work(batch, tmp_path, content, words):
    assert words in only_error(batch(content))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("other", ["my notes", line("a") + "\n"], ids=["notes", "the input"])
def test_another_file_is_never_overwritten(batch, tmp_path, other):
    (tmp_path / "out").write_text(other)
    assert "not a batch's result" in only_error(batch(line("a")))
    assert (tmp_path / "out").read_text() == other
