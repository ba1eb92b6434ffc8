"""The HTTP, converting, engine and job threads under TSan, through the ordinary tests."""

import os
import subprocess
import sys

from support.processes import ROOT

FILES = ["test_api.py", "test_chat.py", "test_http.py", "test_jobs.py", "test_status.py"]
FILES += ["test_file_parts.py"]
WITHOUT_PUBLISHED_MODELS = ["-k", "not real_model and not default_model", "-m", "not long"]


def test_the_server_has_no_data_race(tmp_path):
    subprocess.run(["cmake", "--preset", "tsan"], cwd=ROOT, check=True)
    subprocess.run(["cmake", "--build", "build-tsan", f"-j{os.cpu_count()}"], cwd=ROOT, check=True)
    # Within MPI_Init, and on one thread, Open MPI takes two of its own locks in both orders.
    (tmp_path / "known").write_text("deadlock:mca_btl_tcp\n")
    env = {
        "SFI_TEST_BUILD": "build-tsan",
        "TSAN_OPTIONS": f"log_path={tmp_path}/race suppressions={tmp_path}/known",
        # TSan cannot live with UCX's hooks on mmap.
        "UCX_MEM_EVENTS": "no",
    }
    tests = [sys.executable, "-m", "pytest", "-q", *WITHOUT_PUBLISHED_MODELS, *FILES]
    result = subprocess.run(tests, cwd=ROOT / "tests/e2e", env=os.environ | env)
    assert [path.read_text() for path in tmp_path.glob("race.*")] == []
    assert result.returncode == 0
