"""The page at /, in a browser, against two ranks."""

import re

import pytest
from playwright.sync_api import expect

from support.jobs import ENDLESS, ended, submit
from support.probe import make_case
from support.processes import Server, only_error, run
from support.status_page import StatusPage, chromium, finished_text

CASE = make_case(6000, seed=0)


def document_of(case):
    return case["prompt"][:-2].encode()


def question_of(case):
    return case["prompt"][-2:]


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def server(probe_model):
    with Server(probe_model, "--kv-device", "1GiB", ranks=2) as running:
        yield running


@pytest.fixture
def view(browser, server):
    with StatusPage(browser, server.url) as opened:
        opened.set_options(temperature=0)
        yield opened


def test_an_answer_its_slow_steps_its_map_and_a_follow_up(view, server):
    view.set_options(mode="sfi")
    view.choose("notes", document_of(CASE))
    expect(view.documents).to_contain_text("6,007 tokens")
    answer = view.ask(question_of(CASE))
    assert finished_text(answer) == CASE["answer"]
    expect(answer).not_to_contain_text("Reused")

    job = ended(server, server.get("/v1/jobs")["data"][0]["id"])
    marked = [CASE["answer"][at] for at in job["result"]["sfi"]["slow_at"]]
    assert len(marked) == 3
    assert answer.locator(".output mark").all_text_contents() == marked

    # The last sentence's strip opens at its highest peak.
    support = job["result"]["sfi"]["support"]
    shares = support["selections"][-1]["shares"]
    strips = answer.get_by_role("slider")
    assert strips.count() > 1
    strips.last.focus()
    passage = answer.locator(".passage")
    peak = support["edges"][shares.index(max(shares))]
    expect(passage).to_contain_text(f"Tokens {peak:,} to")
    expect(passage).to_contain_text(("notes:\n" + CASE["prompt"])[peak : peak + 30].strip())
    strips.last.press("Home")
    expect(passage).to_contain_text("Tokens 0 to 46")
    expect(passage).to_contain_text(CASE["prompt"][:30])

    follow_up = view.ask(" " + question_of(CASE))
    assert finished_text(follow_up) == CASE["answer"]
    expect(follow_up).to_contain_text("Reused 5,888 of 6,066 prompt tokens")


def test_a_reload_keeps_the_documents_and_the_conversation_until_they_are_cleared(view, server):
    def reload():
        view.page.reload()
        view.set_options(temperature=0)

    view.choose("notes", document_of(CASE))
    assert finished_text(view.ask(question_of(CASE))) == CASE["answer"]
    expect(view.jobs.first).to_contain_text(question_of(CASE) + "notes")
    reload()
    expect(view.documents).to_contain_text("6,007 tokens")
    assert finished_text(view.answers.first) == CASE["answer"]
    server.client.delete(f"/v1/jobs/{server.get('/v1/jobs')['data'][0]['id']}")
    reload()
    expect(view.answers.first).to_contain_text(CASE["answer"])
    follow_up = view.ask(" " + question_of(CASE))
    assert finished_text(follow_up) == CASE["answer"]
    assert server.get("/v1/jobs")["data"][0]["progress"]["prompt_tokens"] == 6066

    view.choose("long", document_of(make_case(500_000, seed=3)))
    expect(view.ask("AB")).to_contain_text("Reading")
    reload()
    expect(view.answers).to_have_count(3)
    view.answers.last.get_by_role("button", name="Cancel").click()
    view.page.get_by_role("button", name="Clear all").click()
    reload()
    assert finished_text(view.ask("say ABC; A")) == "BC"
    assert (view.answers.count(), view.documents.count()) == (1, 0)


def test_progress_ranks_charts_and_cancel(view, server):
    view.choose("long", document_of(make_case(500_000, seed=1)))
    answer = view.ask("AB")
    expect(answer).to_contain_text(re.compile(r"Reading: [1-9][\d,]+ of 500,008 tokens, about \d"))
    assert 0 < float(answer.get_by_role("progressbar").get_attribute("value")) < 1
    expect(view.jobs.first).to_contain_text(re.compile(r"running.*Reading.* left"))
    for rank in range(2):
        row = view.page.locator("#ranks li").nth(rank)
        expect(row).to_contain_text(re.compile(rf"Rank {rank}.*device[1-9][\d,]* of .*host.*disk"))
    for title in ("Prompt tokens", "Link traffic"):
        expect(view.page.locator("figure", has_text=title)).to_contain_text(
            re.compile(r"peak [1-9]")
        )

    answer.get_by_role("button", name="Cancel").press("Enter")
    expect(answer.get_by_role("status")).to_have_text("Cancelled.")
    expect(view.page.get_by_label("Question")).to_have_value("AB")
    assert server.get("/v1/jobs")["data"][0]["status"] == "cancelled"


def test_anothers_job_streams_and_is_cancelled_from_the_list(view, server):
    job_id = submit(server, ENDLESS | {"logit_bias": {ord("e"): 100}})
    row = view.page.get_by_role("listitem", name=job_id)
    row.get_by_role("button", name="Result").click()
    dialog = view.page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile(r"eee.*Answering"))
    view.page.keyboard.press("Escape")
    row.get_by_role("button", name="Cancel").press("Enter")
    expect(row).to_contain_text("cancelled")
    expect(row.get_by_role("button", name="Result")).to_be_focused()
    assert ended(server, job_id)["status"] == "cancelled"


def test_markup_stays_text(view):
    name, script = "<img src=x onerror=alert(1)>", "<script>alert(2)</script>"
    view.set_options(budget=64)
    view.drop(name, (f"{script} " + "A<IMG>; " * 3 + "tail " * 2000).encode())
    expect(view.documents).to_contain_text(name)
    answer = view.ask("<b>bold A")
    assert finished_text(answer) == "<IMG>"
    answer.get_by_role("slider").focus()
    answer.get_by_role("slider").press("Home")
    expect(answer.locator(".passage")).to_contain_text(script)
    expect(view.page.locator(".question")).to_have_text("<b>bold A")
    assert view.page.locator("body img, body script, body b").count() == 0


def test_a_phone_and_the_keyboard_alone(browser, server):
    with StatusPage(browser, server.url, width=320, height=640) as view:
        keyboard = view.page.keyboard
        expect(view.connection).to_have_text("Connected")
        keyboard.press("Tab")
        expect(view.page.get_by_role("button", name="Choose files")).to_be_focused()
        view.choose("x" * 200, document_of(CASE))
        keyboard.press("Tab")
        expect(view.page.get_by_label("Encoding")).to_be_focused()
        keyboard.press("Tab")
        expect(view.page.get_by_role("button", name="Remove")).to_be_focused()
        keyboard.press("Tab")
        keyboard.type(question_of(CASE) + "\n")
        assert finished_text(view.answers.first)
        keyboard.press("Shift+Tab")
        expect(view.page.locator(".passage")).to_be_visible()
        assert view.is_within_its_width()


def test_what_is_refused_says_why_and_keeps_the_question(view):
    view.drop("paper.pdf", b"%PDF-1.7\n\x00\x01")
    view.drop("program", bytes(range(256)))
    expect(view.documents.first).to_contain_text("paper.pdf is damaged")
    expect(view.documents.last).to_contain_text("is binary")
    view.ask("hello")
    expect(view.page.locator("#ask-error")).to_contain_text("paper.pdf was not read")
    view.page.get_by_role("button", name="Clear all").click()
    view.ask("")
    expect(view.page.locator("#ask-error")).to_contain_text("type one first")
    view.set_options(temperature=1000)
    view.ask("hello")
    expect(view.page.locator("#ask-error")).to_contain_text(re.compile("temperature.* 0 to 100"))
    expect(view.page.get_by_label("Question")).to_have_value("hello")


def test_a_wrong_key_and_then_the_right_one(browser, probe_model):
    key = "s3crét"
    with (
        Server(probe_model, ranks=2, env={"SFI_API_KEY": key}) as server,
        StatusPage(browser, server.url) as view,
    ):
        dialog = view.page.get_by_role("dialog")
        expect(dialog.get_by_label("API key")).to_be_focused()
        view.page.keyboard.type("guess\n")
        expect(dialog).to_contain_text("That key is wrong")
        assert view.page.locator("#ranks li").count() == 0
        view.page.keyboard.type(key + "\n")
        expect(view.connection).to_have_text("Connected")
        view.page.reload()
        view.set_options(temperature=0)
        assert finished_text(view.ask("say ABC; A")) == "BC"


@pytest.mark.heavy
def test_a_lost_server_is_shown_and_the_answer_comes_when_it_is_back(
    browser, probe_model, tmp_path
):
    case = make_case(100_000, seed=2)
    with (
        # Small chunks make the prefill last until the page has shown it.
        Server(probe_model, "--state-dir", tmp_path, "--max-chunk", 16, ranks=2) as first,
        StatusPage(browser, first.url) as view,
    ):
        view.set_options(temperature=0)
        view.choose("long", document_of(case))
        answer = view.ask(question_of(case))
        expect(answer).to_contain_text("Reading")
        first.kill()
        expect(view.page.locator("#outage")).to_contain_text("Check that it is running")
        expect(answer).to_contain_text("The job goes on when the server is back")
        port = first.url.rpartition(":")[2]
        with Server(probe_model, "--state-dir", tmp_path, ranks=2, port=port):
            assert finished_text(answer) == case["answer"]
            expect(view.connection).to_have_text("Connected")
            expect(view.page.locator("#outage")).to_be_empty()


def test_a_file_gives_one_answer_however_it_was_saved_and_sent(browser, random_model, tmp_path):
    """The random model's answer turns on every byte of its prompt. It has no chat template."""
    name, text = "résumé one.txt", "“Déjà vu” costs 5 €.\n\nNaïve café\n"
    windows = text.replace("\n", "\r\n")
    forms = [text.encode(), text.rstrip().encode()]
    forms += [windows.encode(encoding) for encoding in ("utf-8-sig", "utf-16")]
    flags = ["--temperature", 0, "--max-tokens", 16, "--file", name, "Why?"]
    with Server(random_model) as server, StatusPage(browser, server.url) as view:
        view.set_options(temperature=0, max_tokens=16)

        def commands(content, *more):
            (tmp_path / name).write_bytes(content)
            starts = [("run", "--model", random_model), ("submit", "--url", server.url)]
            return [run(*start, *flags, *more, cwd=tmp_path) for start in starts]

        def answers(content, encoding=""):
            view.page.get_by_label("Encoding").fill(encoding)
            more = ["--encoding", encoding] if encoding else []
            view.choose(name, content)
            shown = finished_text(view.ask("Why?"))
            view.page.get_by_role("button", name="Remove").click()
            view.page.get_by_role("button", name="New conversation").click()
            return {shown + "\n", *(result.stdout for result in commands(content, *more))}

        assert len(same := set().union(*map(answers, forms))) == 1
        for encoding in ("utf-16be", "cp1252"):
            assert answers(text.encode(encoding), encoding) == same
        assert answers(text.replace("é", "è").encode()).isdisjoint(same)
        for result in commands(b"%PDF-1.7\n"):
            assert "is damaged" in only_error(result)
