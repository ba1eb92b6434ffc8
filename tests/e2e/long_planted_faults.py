"""Each classic CUDA mistake, planted in the real sources, fails a test under the emulator.

It recompiles for every fault, so scripts/long-tests runs it and scripts/test does not.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support.cuda import cute_verdict
from support.processes import BUILD, ROOT

LIBRARY = "libsfi_cuda_emulated.so"
ATTENTION, NCCL = "kernels/cuda/attention.cu", "comm/nccl.cpp"
TILES = "kernels/cuda/attention_tiles.cuh"
FEW_ROWS = "kernels/cuda/few_rows.cu"
HOPPER, QUERIES = "kernels/cuda/hopper_attention.cu", "kernels/cuda/warp_queries.cuh"
DEVICE = "kernels/cuda/cuda_device.cpp"
WAIT = "wait_for_copies<0>();"
ATTENTION_TESTS, RING_TESTS = "*Attention.*/EmulatedCuda", "Communicator.AllGather*"

HOPPER_TESTS = "*Attention.Divides*/EmulatedCuda"

# The tests to run, and the edits as (file, text, replacement).
FAULTS = {
    "no barrier between tiles": (
        ATTENTION_TESTS,
        [(ATTENTION, "__syncthreads();  // everyone's copies", "//")],
    ),
    "no barrier before memory is reused": (
        ATTENTION_TESTS,
        [(ATTENTION, "__syncthreads();  // the tiles' memory", "//")],
    ),
    "no barrier after int8 is widened": (
        ATTENTION_TESTS,
        [(TILES, "__syncthreads();  // every row is widened", "//"), (ATTENTION, WAIT, WAIT)],
    ),
    "the host reads device memory": (
        ATTENTION_TESTS,
        [(ATTENTION, "args.groups.empty()", "args.groups.address()->num_rows == 0")],
    ),
    "a transfer does not wait for its input": (
        RING_TESTS,
        [(NCCL, "cuda::order_after(stream_.get(), device_.stream(), inputs_ready_);", "")],
    ),
    "nothing waits for a transfer": (
        RING_TESTS,
        [(NCCL, "cuda::order_after(device_.stream(), stream_.get(), transfers_done_);", "")],
    ),
    "work aside does not wait for its input": (
        "Communicator.WorkAside*",
        [(DEVICE, "order_after(side_stream_.get(), stream_.get(), before_aside_);", "")],
    ),
    "nothing waits for work aside": (
        "Communicator.WorkAside*",
        [(DEVICE, "cudaStreamWaitEvent(stream_.get(), done.get(), 0)", "cudaSuccess")],
    ),
    "an early kernel that never waits": (
        "*Linear.FewRows*/EmulatedCuda",
        [(FEW_ROWS, "wait_for_earlier_kernels();", "")],
    ),
    "no barrier before the warps' sums are added": (
        "*Linear.FewRows*/EmulatedCuda",
        [(FEW_ROWS, "__syncthreads();  // every warp's sums", "//")],
    ),
    "no barrier between a block's groups": (
        ATTENTION_TESTS,
        [(ATTENTION, "__syncthreads();  // the next group", "//")],
    ),
    "no barrier before the lists are merged": (
        "*Support.TheBest*/EmulatedCuda",
        [("kernels/cuda/support.cu", "__syncthreads();  // the followers", "//")],
    ),
    "no wait for a stage to fill": (
        HOPPER_TESTS,
        [(HOPPER, "ring().filled[at_.stage].wait(at_.lap);", "")],
    ),
    "no wait for a stage to be free": (
        HOPPER_TESTS,
        [(HOPPER, "ring.freed[at_.stage].wait(at_.lap - 1);", "")],
    ),
    "a miscounted wait for products": (
        HOPPER_TESTS,
        [(HOPPER, "finish_product<1>", "finish_product<2>")],
    ),
    "no wait for cp.async": (ATTENTION_TESTS, [(ATTENTION, WAIT, "")]),
    "a miscounted wait": (ATTENTION_TESTS, [(ATTENTION, WAIT, "wait_for_copies<1>();")]),
    "a misaligned load": (
        "*RowOps.Copies*/EmulatedCuda",
        [("kernels/cuda/rows.cu", "chunks * kChunkElements;", "chunks * kChunkElements + 1;")],
    ),
    "shared memory without opting in": (
        ATTENTION_TESTS,
        [("kernels/cuda/block.cuh", "48 * kKiB", "480 * kKiB"), (ATTENTION, WAIT, WAIT)],
    ),
    "an allocation during capture": (
        "Graph.EachLater*",
        [
            (
                DEVICE,
                "  try {\n    enqueue();",
                "try { allocate(8); enqueue();",
            )
        ],
    ),
}

# The second and third registers of A change places, in the kernel and in the emulator.
SHARED_MISTAKE = [
    (
        "tests/emulator/fragments.h",
        "i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8",
        "i / 4 * 8, lane % 4 * 2 + i % 2 + i / 2 % 2 * 8",
    ),
    ("tests/emulator/warp.cpp", "namespace {", "namespace {"),
    (ATTENTION, WAIT, WAIT),
    (QUERIES, "queries[step][half]", "queries[step][2 * half]"),
    (QUERIES, "queries[step][2 + half]", "queries[step][2 * half + 1]"),
    (QUERIES, "weights[i / 4][i % 4]", "weights[i / 4][i % 2 * 2 + i / 2 % 2]"),
]


def edited_unit(source, folder):
    """What to compile in place of `source`, which may be a unity file; None if it has no edit."""
    text = source.read_text()
    for copy in (*folder.glob("*/**/*.cu"), *folder.glob("*/**/*.cpp")):
        original = ROOT / copy.relative_to(folder)
        if original == source:
            return copy
        text = text.replace(f'#include "{original}"', f'#include "{copy}"')
    if text == source.read_text():
        return None
    (folder / source.name).write_text(text)
    return folder / source.name


def passes_with(edits, tests, folder):
    """Builds the emulator from edited copies in `folder`, which come first on the include path."""
    for name, text, replacement in edits:
        copy = folder / name
        source = (copy if copy.exists() else ROOT / name).read_text()
        assert text in source
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(source.replace(text, replacement, 1))

    commands = subprocess.check_output(["ninja", "-t", "commands", LIBRARY], cwd=BUILD, text=True)
    *compiles, link = commands.splitlines()
    relink = link.replace(f"-o {LIBRARY}", f"-o {folder / LIBRARY}")
    for number, words in enumerate(shlex.split(line) for line in compiles if " -c " in line):
        if not (unit := edited_unit(Path(words[-1]), folder)):
            continue
        first_flag = next(i for i, word in enumerate(words) if word.startswith(("-D", "-I")))
        compiler = [words[first_flag - 1], f"-I{folder}", *words[first_flag : words.index("-MD")]]
        subprocess.run([*compiler, "-w", "-c", unit, "-o", folder / f"{number}.o"], check=True)
        relink = relink.replace(words[words.index("-o") + 1], str(folder / f"{number}.o"))
    assert any(folder.glob("*.o"))
    subprocess.run(relink, shell=True, cwd=BUILD, check=True)

    program = shutil.copy(BUILD / "sfi_unit_tests", folder)  # it loads the emulator beside it
    result = subprocess.run(
        [program, f"--gtest_filter={tests}", "--gtest_fail_fast"],
        env=os.environ | ({"SFI_EMULATOR_GPU": "hopper"} if tests == HOPPER_TESTS else {}),
        capture_output=True,
        timeout=300,
    )
    assert b"[ RUN " in result.stdout
    return result.returncode == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    tests, edits = FAULTS[fault]
    assert not passes_with(edits, tests, tmp_path)


def test_only_cute_catches_a_layout_that_kernel_and_emulator_both_get_wrong(tmp_path):
    assert passes_with(SHARED_MISTAKE, ATTENTION_TESTS, tmp_path)
    assert cute_verdict(tmp_path) == "1024 compared, 128 wrong\n"


@pytest.mark.parametrize("tests", sorted({tests for tests, _ in FAULTS.values()}))
def test_a_rebuild_with_no_fault_passes(tests, tmp_path):
    edits = [edit for its_tests, some in FAULTS.values() if its_tests == tests for edit in some]
    assert passes_with([(name, text, text) for name, text, _ in edits], tests, tmp_path)
