"""Responses that are kept: `previous_response_id`, `background`, and who may see them."""

import openai
import pytest

from support.agents import FILLER, WEATHER, occupied
from support.processes import Server, wait_until
from support.schemas import check_openai

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}]


@pytest.fixture(scope="module")
def server(scripted_model):
    with Server(scripted_model, "--served-model-name", "m", "--max-running", 1) as running:
        yield running


def finished(client, id):
    def get():
        response = client.responses.retrieve(id)
        check_openai("Response", response.to_dict())
        return response.status not in ("queued", "in_progress") and response

    return wait_until(get)


@pytest.mark.parametrize("streams", [False, True])
def test_a_chain_of_responses_has_the_prompt_of_the_whole_history(server, streams):
    responses = server.openai().responses

    def ask(**fields):
        made = responses.create(model="m", tools=TOOLS, stream=streams, **fields)
        return list(made)[-1].response if streams else made

    history = [{"role": "user", "content": f"greet {FILLER}"}]
    last = ask(input=history[0]["content"])
    result = {"type": "function_call_output", "call_id": "call_1", "output": "1"}
    for following in ({"role": "user", "content": "call"}, result):
        history += [*(item.to_dict() for item in last.output), following]
        last = ask(input=history[-1:], previous_response_id=last.id)
        assert last.usage.input_tokens == ask(input=history, store=False).usage.input_tokens
        assert last.usage.input_tokens_details.cached_tokens >= 2048
    assert last.output_text == "It is cold."
    assert responses.retrieve(last.id).to_dict() == last.to_dict()
    assert server.get("/v1/jobs")["data"] == []


def test_a_reference_stands_for_a_stored_item(server):
    question, following = ({"role": "user", "content": word} for word in ("ponder", "greet"))
    items = server.post("/v1/responses", input=[question])["output"]
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    by_value, by_reference = (
        server.post("/v1/responses", input=[question, *middle, following])["usage"]
        for middle in (items, references)
    )
    assert by_value == by_reference
    unknown = {"input": [{"type": "item_reference", "id": "x"}]}
    assert server.client.post("/v1/responses", json=unknown).status_code == 404


@pytest.mark.parametrize("fields", [{"store": False}, {"prompt_cache_retention": "in_memory"}])
def test_a_response_may_stay_off_the_disk(server, fields):
    reply = server.post("/v1/responses", input="greet", **fields)
    assert reply["store"] is False
    with pytest.raises(openai.NotFoundError, match="may not have been stored"):
        server.openai().responses.create(model="m", input="x", previous_response_id=reply["id"])


def test_a_background_response_can_be_cancelled(server):
    client = server.openai()
    with occupied(server, 0.5):
        made = client.responses.create(model="m", input="greet", background=True)
        with pytest.raises(openai.BadRequestError, match="has not finished"):
            client.responses.create(model="m", input="x", previous_response_id=made.id)
        assert client.responses.cancel(made.id).status == "cancelled"
    assert finished(client, made.id).output == []


def test_responses_outlive_a_crash_but_not_their_deletion(scripted_model, tmp_path):
    flags = ["--served-model-name", "m", "--state-dir", tmp_path, "--max-running", 1]
    with Server(scripted_model, *flags) as server:
        responses = server.openai().responses
        first = responses.create(model="m", input="greet confidentially")
        with occupied(server, 0.5):
            second = responses.create(
                model="m", input="ponder", previous_response_id=first.id, background=True
            )
            server.kill()
    with Server(scripted_model, *flags) as server:
        client = server.openai()
        done = finished(client, second.id)
        assert (done.id, done.created_at, done.background) == (second.id, second.created_at, True)
        assert done.output_text == "Yes."
        assert b"confidentially" in (tmp_path / "jobs.db").read_bytes()
        for response in (first, second):
            client.responses.delete(response.id)
            assert server.client.get(f"/v1/responses/{response.id}").status_code == 404
        assert b"confidentially" not in (tmp_path / "jobs.db").read_bytes()


def test_responses_are_their_tenants_and_expire(scripted_model, tmp_path):
    (tmp_path / "keys").write_text("first-key\nother-key\n")
    flags = ["--api-key-file", tmp_path / "keys", "--job-retention", 2]
    with Server(scripted_model, *flags) as server:
        server.client.headers["Authorization"] = "Bearer first-key"
        id = server.post("/v1/responses", input="greet")["id"]
        path, other = f"/v1/responses/{id}", {"Authorization": "Bearer other-key"}
        following = {"input": "x", "previous_response_id": id}
        for method, url, body in [
            ("GET", path, None),
            ("DELETE", path, None),
            ("POST", f"{path}/cancel", None),
            ("POST", "/v1/responses", following),
        ]:
            assert server.client.request(method, url, json=body, headers=other).status_code == 404
        assert server.get(path)["id"] == id
        wait_until(lambda: server.client.get(path).status_code == 404)


def test_responses_leave_half_of_the_store_to_jobs(scripted_model):
    with Server(scripted_model, "--max-job-store-size", "400K") as server:
        stored = [server.post("/v1/responses", input=FILLER * 8)["store"] for _ in range(8)]
        assert (stored[0], stored[-1]) == (True, False)
        server.post("/v1/responses", input=FILLER * 8, background=True)
