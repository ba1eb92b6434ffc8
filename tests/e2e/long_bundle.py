"""The bundle is small, and runs from anywhere on its own libraries."""

import json
import os
import re
import subprocess

import pytest

from support.cuda import needs_cuda
from support.probe import make_case
from support.processes import ROOT

OF_GLIBC = r"/(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|nss_\w+)\.so.*)$"


def test_two_ranks_from_another_folder(probe_model, tmp_path):
    archive = tmp_path / "bundle.tar.gz"
    subprocess.run([ROOT / "scripts/bundle", archive], check=True)
    assert archive.stat().st_size < 60e6
    subprocess.run(["tar", "-xf", archive], cwd=tmp_path, check=True)

    case, programs = make_case(3000, seed=0), tmp_path / "sfi/bin"
    flags = ["--model", probe_model, "--device", "cpu", "--temperature", "0", case["prompt"]]
    traced = ["-x", "LD_DEBUG=libs", "-x", f"LD_DEBUG_OUTPUT={tmp_path}/loads"]
    answer = subprocess.check_output(
        [programs / "mpirun", "-np", "2", *traced, programs / "sfi", "run", *flags],
        env={"PATH": os.defpath, "HOME": str(tmp_path)},
        text=True,
    )
    assert answer == case["answer"] + "\n"
    traces = (path.read_text() for path in tmp_path.glob("loads.*"))
    logs = "".join(text for text in traces if "libmpi" in text)  # not the search for wheels
    loaded = set(re.findall(r"calling init: (\S+)", logs))
    assert f"{tmp_path}/sfi/lib/libmpi.so.40" in loaded
    foreign = {path for path in loaded if not path.startswith(str(tmp_path))}
    assert not {path for path in foreign if not re.search(OF_GLIBC, path)}


@needs_cuda
def test_the_gpu_report_in_a_bare_root(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("debootstrap needs root")
    root = tmp_path / "root"
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True)
    subprocess.run([ROOT / "scripts/bundle", tmp_path / "bundle.tar.gz"], check=True)
    subprocess.run(["tar", "-xf", tmp_path / "bundle.tar.gz"], cwd=root, check=True)

    def report(*flags):
        mounts = 'for dir in dev proc sys; do mount --rbind /$dir "$0/$dir"; done'
        inside = ["unshare", "-m", "sh", "-c", mounts + '; exec chroot "$0" "$@"', root]
        result = subprocess.run(
            [*inside, "/sfi/bin/gpu-report", *flags, "/out"], env={"PATH": os.environ["PATH"]}
        )
        return result.returncode, json.loads((root / "out/gpu-report.json").read_text())

    status, found = report("--emulated")
    assert (status, found["passed"]) == (0, True)
    steps = {row["step"] for row in found["parts"]["bench"]["result"]["kernels"]}
    assert steps == {"prefill", "fast", "slow", "checking"}
    assert found["parts"]["ring-bench"]["result"]["ranks"] == 2
    assert found["parts"]["group-bench"]["result"]["tensor_parallel"] == 2

    status, found = report()
    assert (status, found["passed"]) == (1, False)
    assert "no NVIDIA driver" in (root / "out/gpu-report.txt").read_text()
