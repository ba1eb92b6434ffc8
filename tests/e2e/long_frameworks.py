"""The frameworks of docs/clients.md, each with the lines that the manual gives for it."""

import re
import subprocess
import venv
from pathlib import Path

import pytest

from support.models import download
from support.processes import ROOT, Server

PACKAGES = [
    "instructor==1.18.0",
    "langchain-openai==1.8.11",
    "litellm==1.115.1",
    "pydantic-ai-slim[openai]==2.85.0",
]
START = """
from pydantic import BaseModel

class City(BaseModel):
    name: str
    country: str

def population(city: str) -> int:
    "The number of people who live in a city."
    asked.append(city)
    return 709037

asked = []
question = "Extract the city: Oslo lies in Norway."
messages = [{"role": "user", "content": question}]
"""
# Each runs after the manual's lines.
CHECKS = {
    "pydantic-ai": """
assert Agent(model, output_type=City).run_sync(question).output.country == "Norway"
from pydantic_ai import NativeOutput
from pydantic_ai.models.openai import OpenAIResponsesModel
for each in (model, OpenAIResponsesModel("NAME", provider=provider)):
    assert Agent(each, output_type=NativeOutput(City)).run_sync(question).output.country == "Norway"
    answer = Agent(each, tools=[population]).run_sync("What is the population of Oslo?").output
    assert asked.pop() == "Oslo" and "709" in answer, answer
""",
    "instructor": """
assert client.create(model="NAME", messages=messages, response_model=City).country == "Norway"
""",
    "LangChain": """
for method in ("json_schema", "function_calling"):
    assert model.with_structured_output(City, method=method).invoke(question).country == "Norway"
(call,) = model.bind_tools([population]).invoke("What is the population of Oslo?").tool_calls
assert call["args"] == {"city": "Oslo"}
""",
    "litellm": """
reply = complete(messages=messages, response_format=City)
assert City.model_validate_json(reply.choices[0].message.content).country == "Norway"
try:
    complete(messages=[{"role": "user", "content": "word " * 5000}])
    raise SystemExit("the prompt fitted")
except litellm.ContextWindowExceededError:
    pass
""",
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    venv.create(folder, with_pip=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", *PACKAGES], check=True)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The default model, made greedy so that its answers can be checked."""
    folder = tmp_path_factory.mktemp("greedy")
    flags = ["--served-model-name", "NAME", "--max-context", 4096]
    for file in Path(download("ibm-granite/granite-4.0-350m")).iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    with Server(folder, *flags) as running:
        yield running


@pytest.mark.parametrize("name", CHECKS)
def test_a_framework_gets_typed_answers(python, server, name):
    manual = (ROOT / "docs/clients.md").read_text()
    (lines,) = re.findall(rf"```python\n# {name}\n(.*?)```", manual, re.S)
    program = START + lines.replace("http://127.0.0.1:8000", server.url) + CHECKS[name]
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    result = subprocess.run([python, "-c", program], env=offline, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
