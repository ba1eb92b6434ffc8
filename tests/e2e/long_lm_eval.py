"""The manual's `lm_eval` command, on a task of probe cases in place of one that is downloaded."""

import json
import os
import re
import subprocess
import venv

from support.probe import make_case
from support.processes import ROOT, Server

TASK = {
    "task": "probe",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "cases.jsonl"}},
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "prompt",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 100, "do_sample": False},
    "metric_list": [{"metric": "exact_match"}],
}
BARE_TEMPLATE = "{{ messages[-1].content }}"


def test_the_command_tells_the_modes_apart(probe_model, tmp_path):
    venv.create(tmp_path / "python", with_pip=True)
    programs = tmp_path / "python/bin"
    subprocess.run([programs / "pip", "install", "--quiet", "lm_eval[api]==0.4.13"], check=True)
    (tmp_path / "probe.yaml").write_text(json.dumps(TASK))
    cases = (json.dumps(make_case(8192, seed)) for seed in range(4))
    (tmp_path / "cases.jsonl").write_text("\n".join(cases))
    (command,) = re.findall(
        r"```sh\n(lm_eval .*?)\n```", (ROOT / "docs/quality.md").read_text(), re.S
    )

    scores = {}
    flags = ["--served-model-name", "NAME", "--chat-template", BARE_TEMPLATE, "--budget", 0]
    flags += ["--recall", 0]
    with Server(probe_model, *flags) as server:
        for mode in ("sfi", "exact"):
            own = command.replace("http://127.0.0.1:8000", server.url).replace(":sfi", f":{mode}")
            own = own.replace("TASK", f"probe --include_path . --output_path {mode}")
            env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
            subprocess.run(own, shell=True, check=True, cwd=tmp_path, env=env)
            (results,) = (tmp_path / mode).glob("**/results*.json")
            scores[mode] = json.loads(results.read_text())["results"]["probe"]["exact_match,none"]
    assert scores == {"sfi": 0, "exact": 1}
