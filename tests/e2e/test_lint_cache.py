"""scripts/tidy.py skips a source only while nothing that clang-tidy reads has changed."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support.processes import ROOT

CHECKS = "WarningsAsErrors: '*'\nHeaderFilterRegex: '.*'\nChecks: -*,modernize-use-nullptr{}\n"


@pytest.mark.skipif(not shutil.which("clang-tidy-19"), reason="scripts/lint installs clang-tidy")
def test_a_pass_is_kept_across_clones_until_an_input_changes(tmp_path):
    def lint(clone, header="typedef int Count;", more_checks="", flags=""):
        root = tmp_path / clone
        root.mkdir(exist_ok=True)
        (root / "a.cpp").write_text('#include "a.h"\n#ifdef OLD\nint* old = 0;\n#endif\n')
        (root / "a.h").write_text(header)
        (root / ".clang-tidy").write_text(CHECKS.format(more_checks))
        entry = {"directory": str(root), "file": str(root / "a.cpp")}
        entry["command"] = f"c++ {flags} -o a.o -c {root}/a.cpp"
        (root / "compile_commands.json").write_text(json.dumps([entry]))
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        command = [sys.executable, ROOT / "scripts/tidy.py", "."]
        result = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
        return result.returncode, result.stdout.splitlines()[-1].split("1 ")[1].split(",")[0]

    assert lint("one") == (0, "passed")
    assert lint("two") == (0, "cached")
    assert lint("two", header="int* none = 0;") == (1, "failed")
    assert lint("two", header="int* none = 0;") == (1, "failed")
    assert lint("two", more_checks=",modernize-use-using") == (1, "failed")
    assert lint("two", flags="-DOLD") == (1, "failed")
