"""A published model whose weights are split between two ranks."""

from support.models import SMOLLM3, download
from support.processes import Server
from support.tiers import peak_mebibytes, process_peak_mebibytes


def ask(server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = server.post(
        "/v1/chat/completions",
        messages=messages,
        temperature=0,
        max_tokens=20,
        chat_template_kwargs={"enable_thinking": False},
    )
    assert "Paris" in reply["choices"][0]["message"]["content"]


def test_each_of_two_ranks_takes_little_more_than_half_the_memory():
    """A peak of resident memory counts the mapped pages that a process has touched."""
    model = download(SMOLLM3)
    for dtype in ("auto", "int8"):
        with Server(model, "--weight-dtype", dtype) as server:
            ask(server)
            alone = process_peak_mebibytes(server.process.pid)
        with Server(model, "--weight-dtype", dtype, "--tensor-parallel", 2, ranks=2) as server:
            ask(server)
            each = peak_mebibytes(server)
        print(f"weights in {dtype}: {alone:.0f} MiB alone, and {each} in a group")
        assert max(each) < 0.6 * alone
