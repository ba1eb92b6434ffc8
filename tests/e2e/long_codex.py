"""The real Codex program, set up as docs/clients.md says. SFI_TEST_CODEX may name a copy of it."""

import os
import re
import subprocess
import sys

import pytest

from support.processes import ROOT, Server
from support.scripted import write_scripted_model

pytestmark = pytest.mark.long

SCRIPTS = {
    "edit": [
        '<tool_call>{"name": "exec_command", "arguments": ',
        '{"cmd": "sed -i s/teh/the/ note.txt"}}</tool_call>',
    ],
    "done": ["I mended ", "the typo."],
}
OFFLINE = ["-c", "check_for_update_on_startup=false", "-c", "analytics.enabled=false"]


@pytest.fixture
def codex(tmp_path):
    if "SFI_TEST_CODEX" in os.environ:
        return os.environ["SFI_TEST_CODEX"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path / "codex"]
    subprocess.run([*install, "openai-codex-cli-bin==0.173.0"], check=True)
    return tmp_path / "codex/codex_cli_bin/bin/codex"


def test_it_edits_a_file_and_its_second_request_is_cached(codex, tmp_path):
    model = write_scripted_model(tmp_path / "model", SCRIPTS)
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()
    (project / "note.txt").write_text("Mend teh typo.\n")
    (config,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.S)
    with Server(model, "--served-model-name", "NAME") as server:
        (home / "config.toml").write_text(config.replace("http://127.0.0.1:8000", server.url))
        command = [codex, "exec", *OFFLINE, "--skip-git-repo-check", "--sandbox", "workspace-write"]
        result = subprocess.run(
            [*command, "Mend the note."],
            cwd=project,
            env={"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        counts = re.findall(r"(\d+) prompt tokens \((\d+) cached\)", server.log())
    assert (result.returncode, result.stdout) == (0, "I mended the typo.\n"), result.stderr
    assert (project / "note.txt").read_text() == "Mend the typo.\n", result.stderr
    (first, _), (second, cached) = ([int(count) for count in pair] for pair in counts)
    print(f"prompts of {first} and {second} tokens; {cached} cached")
    assert first - 256 <= cached
