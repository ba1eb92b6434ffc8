"""Files inside requests, in the three protocols, and a published model that reads a long PDF."""

import json
import re

import anthropic
import openai
import pytest

from support.documents import (
    SIGNER,
    SIGNER_QUESTION,
    chat_file,
    drawn,
    encoded,
    forty_pages,
    pdf_of,
)
from support.jobs import ended, submit
from support.models import GRANITE_350M, download
from support.processes import Server, run, wait_until
from support.status_page import StatusPage, chromium, finished_text

# The probe model goes on from "A" with what followed it in the document.
PDF = pdf_of(drawn("say ABCDE;"))
PROMPT = "a.pdf:\n[page 1]\nsay ABCDE;\n\nA"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(probe_model):
    with Server(probe_model) as running:
        yield running


def asking(part, text="A", kind="text"):
    return [{"role": "user", "content": [part, {"type": kind, "text": text}]}]


def chat(client, messages):
    model = client.models.list().data[0].id
    reply = client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=40
    )
    return reply.choices[0].message.content


def test_a_chats_file_makes_the_prompt_that_the_command_does(server):
    messages = asking(chat_file("a.pdf", PDF))
    assert bytes(server.post("/tokenize", messages=messages)["tokens"]).decode() == PROMPT
    assert chat(server.openai(), messages) == "BCDE"
    page = chat_file("page", b"<b>say A</b>BC;", "text/html")
    assert chat(server.openai(), asking(page)) == "BC"


def test_responses_with_a_files_bytes_or_its_id(server):
    client = server.openai()
    options = {"model": client.models.list().data[0].id, "temperature": 0}
    uploaded = client.files.create(file=("a.pdf", PDF), purpose="user_data")
    for fields in (chat_file("a.pdf", PDF)["file"], {"file_id": uploaded.id}):
        items = asking({"type": "input_file", **fields}, kind="input_text")
        response = client.responses.create(input=items, **options)
        assert (response.output_text, response.usage.input_tokens) == ("BCDE", len(PROMPT))
    by_id = asking({"type": "file", "file": {"file_id": uploaded.id}})
    assert chat(client, by_id) == "BCDE"
    client.files.delete(uploaded.id)
    later = client.responses.create(input=" A", previous_response_id=response.id, **options)
    assert later.output_text.startswith("BCD")
    with pytest.raises(openai.NotFoundError):
        chat(client, by_id)


def test_messages_with_a_document_from_the_user_or_a_tool(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded(PDF)}
    document = {"type": "document", "source": source, "title": "a.pdf"}
    model = server.get("/v1/models")["data"][0]["id"]
    counted = client.messages.count_tokens(model=model, messages=asking(document))
    assert counted.input_tokens == len(PROMPT)
    for part in (document, {"type": "tool_result", "tool_use_id": "x", "content": [document]}):
        greedy = {"extra_body": {"temperature": 0}, "max_tokens": 9}
        reply = client.messages.create(model=model, messages=asking(part), **greedy)
        assert reply.content[0].text == "BCDE"


def test_a_title_does_not_change_how_an_upload_is_read(server):
    uploaded = server.openai().files.create(file=("a.html", b"<b>x</b>"), purpose="user_data")
    source = {"type": "file", "file_id": uploaded.id}
    messages = asking({"type": "document", "source": source, "title": "Acme Inc. lease"})
    counted = server.post("/v1/messages/count_tokens", messages=messages)
    assert counted["input_tokens"] == len("Acme Inc. lease:\nx\n\nA")


def test_jobs_and_both_kinds_of_batch(server, probe_model, tmp_path):
    body = {"messages": asking(chat_file("a.pdf", PDF)), "temperature": 0}
    results = [ended(server, submit(server, body, url=CHAT))["result"]]
    line = json.dumps({"custom_id": "a", "url": CHAT, "body": body})
    client = server.openai()
    file = client.files.create(file=("in", line.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    output = wait_until(lambda: client.batches.retrieve(batch.id).output_file_id)
    results.append(client.files.content(output).json()["response"]["body"])
    (tmp_path / "in").write_text(line)
    run("batch", "--model", probe_model, "-i", tmp_path / "in", "-o", tmp_path / "out")
    results.append(json.loads((tmp_path / "out").read_text())["response"]["body"])
    assert [result["choices"][0]["message"]["content"] for result in results] == 3 * ["BCDE"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"file_data": "not base64!"}, "base64"),
        ({"file_data": "QUJD-_-_"}, "base64"),
        ({"file_url": "https://example.org/a.pdf"}, "fetches nothing"),
        ({"filename": "a.pdf"}, "file_data"),
        (chat_file("scan.pdf", pdf_of(""))["file"], "scan.pdf has no text"),
    ],
)
def test_a_bad_part_is_named(server, fields, words):
    response = server.client.post(CHAT, json={"messages": asking({"type": "file", "file": fields})})
    error = response.json()["error"]
    assert response.status_code == 400
    assert words in error["message"]
    assert error["param"].startswith("messages[0].content[0]")


def test_another_tenants_upload_is_not_found(probe_model, tmp_path):
    (tmp_path / "keys").write_text("one\ntwo\n")
    with Server(probe_model, "--api-key-file", tmp_path / "keys") as server:
        owner, other = (server.openai().with_options(api_key=key) for key in ("one", "two"))
        uploaded = owner.files.create(file=("a.pdf", PDF), purpose="user_data")
        messages = asking({"type": "file", "file": {"file_id": uploaded.id}})
        assert chat(owner, messages) == "BCDE"
        with pytest.raises(openai.NotFoundError):
            chat(other, messages)


@pytest.mark.heavy
def test_the_default_model_answers_about_forty_pages_by_command_page_and_client(tmp_path):
    """All three make the same prompt, so the later two find it cached."""
    (tmp_path / "lease.pdf").write_bytes(content := forty_pages())
    with Server(download(GRANITE_350M)) as server, chromium() as browser:
        flags = ["--url", server.url, "--temperature", 0, "--max-tokens", 40, "-f", "lease.pdf"]
        assert SIGNER in run("submit", *flags, SIGNER_QUESTION, cwd=tmp_path, timeout=600).stdout
        with StatusPage(browser, server.url) as view:
            view.set_options(temperature=0, max_tokens=40)
            view.choose("lease.pdf", content)
            answer = view.ask(SIGNER_QUESTION)
            assert SIGNER in finished_text(answer)
            assert re.search(r"Reused 2,\d+ of 2,", answer.text_content())
        assert SIGNER in chat(
            server.openai(), asking(chat_file("lease.pdf", content), SIGNER_QUESTION)
        )
