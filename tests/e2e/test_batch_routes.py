"""/v1/files and /v1/batches, through the `openai` client."""

import json

import openai
import pytest

from support.jobs import ENDLESS, probe_body
from support.probe import make_case
from support.processes import Server, wait_until
from support.schemas import check_openai

URL = "/v1/completions"


@pytest.fixture(scope="module")
def server(probe_model):
    with Server(probe_model) as running:
        yield running


def lines_of(bodies, url=URL):
    lines = ({"custom_id": id, "method": "POST", "url": url, "body": b} for id, b in bodies.items())
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def start(client, content, endpoint=URL):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", metadata={"a": "b"}
    )


def batch_when(client, id, condition):
    def get():
        batch = client.batches.retrieve(id)
        check_openai("Batch", batch.to_dict())
        return condition(batch) and batch

    return wait_until(get, timeout=120)


def results(client, file_id):
    lines = [json.loads(line) for line in client.files.content(file_id).iter_lines()]
    assert len({line["custom_id"] for line in lines}) == len(lines)
    return {line["custom_id"]: line["response"] for line in lines}


def answers(client, id):
    batch = batch_when(client, id, lambda found: found.status == "completed")
    replies = results(client, batch.output_file_id)
    return batch, {name: reply["body"]["choices"][0]["text"] for name, reply in replies.items()}


def test_files_keep_their_bytes_and_names(server):
    files = server.openai().files
    content = b"\r\n--\r\n\r\n" + bytes(range(256)) + b"\r\n"
    made = [
        files.create(file=(f"größe; {i}.jsonl", content * i), purpose="batch") for i in range(3)
    ]
    check_openai("OpenAIFile", made[0].to_dict())
    for i, file in enumerate(made):
        assert (files.retrieve(file.id).filename, file.bytes) == (f"größe; {i}.jsonl", 266 * i)
        assert files.content(file.id).content == content * i
    assert list(files.list(limit=2))[:3] == made[::-1]
    assert list(files.list(limit=2, order="asc"))[-3:] == made
    assert made[0] not in list(files.list(purpose="batch_output"))
    for file in files.list(limit=1):
        assert files.delete(file.id).deleted
    assert files.list().data == []
    with pytest.raises(openai.NotFoundError):
        files.content(made[0].id)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_good_lines_are_answered_and_bad_ones_explained(server, encoding):
    client = server.openai()
    cases = {f"línea {seed}": make_case(200, seed) for seed in range(3)}
    bodies = {name: probe_body(case) for name, case in cases.items()} | {"bad": {"prompt": 7}}
    text = lines_of(bodies) + "\n" + lines_of({"astray": {}}, "/v1/chat/completions")
    batch, texts = answers(client, start(client, text.replace("\n", "\r\n").encode(encoding)).id)
    assert texts == {name: case["answer"] for name, case in cases.items()}
    assert batch.request_counts.to_dict() == {"total": 5, "completed": 3, "failed": 2}
    errors = results(client, batch.error_file_id)
    params = {name: reply["body"]["error"]["param"] for name, reply in errors.items()}
    assert params == {"bad": "body.prompt", "astray": "url"}
    assert (next(iter(client.batches.list(limit=1))), batch.metadata) == (batch, {"a": "b"})
    assert server.get("/v1/jobs")["data"] == []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no requests"),
        (b'{"custom_id": "a"}\n{', "line 2"),
        (b'{"custom_id": "\xe9"}', "UTF-8"),
    ],
)
def test_a_damaged_file_is_refused_at_once(server, content, words):
    with pytest.raises(openai.BadRequestError, match=words):
        start(server.openai(), content)


@pytest.mark.parametrize(
    "body", [b"", b"--b\r\n\r\n", b"--b\r\nName: x\r\n\r\nx\r\n--b--", b"--b--"]
)
def test_a_damaged_form_is_refused(server, body):
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert server.client.post("/v1/files", content=body, headers=headers).status_code == 400


def test_a_cancelled_batch_keeps_what_it_has_answered(server):
    client = server.openai()
    bodies = {"short": probe_body(make_case(200, 0))} | {f"endless {i}": ENDLESS for i in range(2)}
    id = start(client, lines_of(bodies).encode()).id
    batch_when(client, id, lambda batch: batch.request_counts.completed == 1)
    assert client.batches.cancel(id).status == "cancelling"
    batch = batch_when(client, id, lambda batch: batch.status == "cancelled")
    assert list(results(client, batch.output_file_id)) == ["short"]
    assert list(results(client, batch.error_file_id)) == ["endless 0", "endless 1"]
    wait_until(lambda: server.get("/v1/cluster")["sequences"]["running"] == 0)


def test_a_batch_that_fills_the_store_ends(probe_model):
    body = {"prompt": "x" * 2000, "max_tokens": 1, "echo": True, "logprobs": 0}
    with Server(probe_model, "--max-job-store-size", "600K", "--max-running-jobs", 1) as server:
        client = server.openai()
        id = start(client, lines_of(dict.fromkeys("abcdefghijklmnop", body)).encode()).id
        batch, texts = answers(client, id)
        errors = results(client, batch.error_file_id)
    assert len(texts) + len(errors) == 16
    assert all("--max-job-store-size" in json.dumps(reply) for reply in errors.values())


def test_a_batch_outlives_crashes_and_its_input_file(probe_model, tmp_path):
    cases = {str(seed): make_case(600, seed) for seed in range(40)}
    flags = ["--state-dir", tmp_path, "--max-running-jobs", 2]
    content = lines_of({name: probe_body(case) for name, case in cases.items()}).encode()
    with Server(probe_model, *flags) as server:
        made = start(server.openai(), content)
        server.openai().files.delete(made.input_file_id)
        batch = batch_when(server.openai(), made.id, lambda b: b.request_counts.completed > 2)
        server.kill()
    assert batch.status == "in_progress"
    with Server(probe_model, *flags) as server:
        _, texts = answers(server.openai(), made.id)
    assert texts == {name: case["answer"] for name, case in cases.items()}


def test_batches_take_responses_are_their_tenants_and_expire(scripted_model, tmp_path):
    (tmp_path / "keys").write_text("first-key\nother-key\n")
    flags = ["--api-key-file", tmp_path / "keys", "--job-retention", 2]
    with Server(scripted_model, *flags) as server:
        own, other = (server.openai().with_options(api_key=k) for k in ("first-key", "other-key"))
        content = lines_of({"a": {"input": "greet"}}, "/v1/responses").encode()
        id = start(own, content, "/v1/responses").id
        batch = batch_when(own, id, lambda found: found.status == "completed")
        reply = results(own, batch.output_file_id)["a"]["body"]
        assert reply["output"][0]["content"][0]["text"] == "Hello. Goodbye."
        for call in (other.batches.retrieve, other.batches.cancel):
            pytest.raises(openai.NotFoundError, call, id)
        for call in (other.files.retrieve, other.files.content, other.files.delete):
            pytest.raises(openai.NotFoundError, call, batch.output_file_id)
        assert other.files.list().data == other.batches.list().data == []
        wait_until(lambda: own.files.list().data == own.batches.list().data == [])
