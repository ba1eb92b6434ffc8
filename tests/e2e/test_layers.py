"""Holds the sources to the layers of docs/architecture.md. It needs no build."""

import re

import pytest

from support.processes import ROOT

# From the bottom up.
FOLDERS = re.search(r"set\(SFI_FOLDERS (.*)\)", (ROOT / "CMakeLists.txt").read_text())[1].split()
# A library's headers, and the paths that may see them.
LIBRARIES = {
    "CUDA": (r"cuda|cublas|nvtx", ("kernels/cuda/", "comm/nccl.cpp")),
    "NCCL": (r"nccl", ("comm/nccl.cpp",)),
    "MPI and UCX": (r"mpi\.h|uc[mpst]/", ("comm/",)),
    "Asio and Beast": (r"boost/(asio|beast)", ("coordinator/http/",)),
}
INCLUDES = {
    path.relative_to(ROOT).as_posix(): re.findall(
        r'^\s*#\s*include\s*[<"](.*?)[>"]', path.read_text(encoding="utf-8"), re.MULTILINE
    )
    for folder in FOLDERS
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in {".h", ".cpp", ".cu", ".cuh"}
}


def headers_seen_by(source):
    """What it includes, directly or through the project's own headers."""
    seen, pending = set(), list(INCLUDES[source])
    while pending:
        if (header := pending.pop()) not in seen:
            seen.add(header)
            pending += INCLUDES.get(header, [])
    return seen


def test_no_folder_includes_one_above_it():
    heights = {folder: height for height, folder in enumerate([*FOLDERS, "tests"])}

    def height(path):
        return heights.get(path.split("/")[0], -1)

    upward = [
        (source, header)
        for source, headers in INCLUDES.items()
        for header in headers
        if height(header) > height(source) or ".." in header
    ]
    assert upward == []


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_librarys_headers_stay_in_their_folder(library):
    pattern, allowed = LIBRARIES[library]
    users = [
        source
        for source in INCLUDES
        if any(re.match(pattern, header) for header in headers_seen_by(source))
    ]
    assert users, "the pattern matches no header"
    assert [source for source in users if not source.startswith(allowed)] == []
