"""Default flags on hosts with limits, and with the defaults of UCX, MPI and NVIDIA's driver."""

import re
import resource
import subprocess

import pytest

from support.probe import make_case
from support.processes import Server, only_error, run, small_disk

MIB = 2**20


def compile_library(path, source):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True
    )


def answers(server):
    case = make_case(3000, seed=0)
    return server.complete(case["prompt"], max_tokens=100)["choices"][0]["text"] == case["answer"]


@pytest.mark.parametrize(
    ("option", "field", "threads"),
    [("--as", "VmSize", 1), ("--as", "VmSize", 64), ("--data", "VmData", 1)],
)
def test_default_sizes_leave_room_under_a_ulimit(probe_model, option, field, threads):
    limit = 6 * 10**9
    wrapper = ["prlimit", f"{option}={limit}"]
    many_cores = {"GLIBC_TUNABLES": "glibc.malloc.arena_max=512"}
    with Server(probe_model, "--threads", threads, wrapper=wrapper, env=many_cores) as server:
        assert answers(server)
        with open(f"/proc/{server.process.pid}/status") as status:
            mapped = 1024 * int(re.search(rf"{field}:\s*(\d+)", status.read())[1])
    assert limit / 3 < mapped < limit - 1.5e9


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "max", "memory.high": 400 * MIB},
        {
            "memory.max": 9000 * MIB,
            "memory.current": 8900 * MIB,
            "memory.stat": f"file {900 * MIB} active_file {100 * MIB} inactive_file {200 * MIB}",
        },
        {
            "memory.limit_in_bytes": 9000 * MIB,
            "memory.usage_in_bytes": 8900 * MIB,
            "memory.stat": f"inactive_file {50 * MIB} total_inactive_file {300 * MIB}",
        },
    ],
    ids=["high", "used", "used-in-version-1"],
)
def test_default_sizes_take_half_of_what_a_cgroup_has_left(probe_model, files):
    """Each cgroup has 400 MiB left."""
    script = "".join(f"echo {text} >$folder/{name}; " for name, text in files.items())
    script = (
        "for folder in /sys/fs/cgroup /sys/fs/cgroup/memory; "
        f'do mkdir -p $folder; {script} done; exec "$@"'
    )
    wrapper = [*small_disk("/sys/fs/cgroup", "1m"), "sh", "-c", script, "sh"]
    with Server(probe_model, "--kv-disk", 0, wrapper=wrapper) as server:
        assert re.search(r"KV on each rank: device 199\.\d MiB", server.log()), server.log()


@pytest.mark.heavy
@pytest.mark.parametrize("env", [{}, {"UCX_TLS": "tcp,sm,self"}, {"UCX_TLS": "^cma"}])
def test_eight_ranks_start_with_dockers_shared_memory(probe_model, env):
    with Server(probe_model, ranks=8, env=env, wrapper=small_disk("/dev/shm", "64m")) as server:
        assert answers(server)


def test_ranks_raise_their_limit_on_locked_memory(probe_model):
    with Server(probe_model, ranks=2, wrapper=["prlimit", "--memlock=0:"]) as server:
        for pid in server.rank_pids():
            soft, hard = resource.prlimit(pid, resource.RLIMIT_MEMLOCK)
            assert soft == hard


def test_ucx_warns_on_standard_error(probe_model):
    case = make_case(300, seed=0)
    flags = ["--model", probe_model, "--temperature", 0, case["prompt"]]
    result = run("run", *flags, ranks=2, env={"UCX_TLS": "tcp,self,nonesuch"})
    assert result.stdout == case["answer"] + "\n"
    assert re.search("UCX on .*nonesuch", result.stderr)


def test_mpi_is_told_that_several_threads_call_it(probe_model, tmp_path):
    compile_library(
        tmp_path / "spy.so",
        """#include <stdio.h>
        int PMPI_Init_thread(int*, char***, int, int*);
        int MPI_Init_thread(int* count, char*** words, int level, int* given) {
          fprintf(stderr, "thread level %d\\n", level);
          return PMPI_Init_thread(count, words, level, given);
        }""",
    )
    env = {"LD_PRELOAD": str(tmp_path / "spy.so")}
    flags = ["--model", probe_model, "--temperature", 0, make_case(300, seed=0)["prompt"]]
    result = run("run", *flags, ranks=2, env=env)
    assert "thread level 3" in result.stderr  # MPI_THREAD_MULTIPLE


@pytest.mark.heavy
@pytest.mark.parametrize(("layers", "chosen"), [("ob1", "ob1"), ("ucx,ob1", "ucx")])
def test_check_names_the_transports(layers, chosen):
    """The second is what the launcher sets for InfiniBand."""
    env = {"OMPI_MCA_pml": layers, "OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}
    env |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
    result = run("check", "--device", "cpu", ranks=2, env=env)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"ring transport +MPI's (\w+)", result.stdout) == [chosen] * 2
    assert re.findall(r"direct transport +(.*)", result.stdout) == ["UCX over tcp/lo"] * 2


@pytest.mark.parametrize(
    ("driver_says", "device", "stops"), [(0, "auto", True), (0, "cpu", False), (100, "auto", False)]
)
def test_a_gpu_without_a_back_end_stops_the_job(probe_model, tmp_path, driver_says, device, stops):
    """The driver says 100 when it has no GPU to show."""
    compile_library(
        tmp_path / "libcuda.so.1", f"int cuInit(unsigned f) {{ return {driver_says}; }}"
    )
    env = {"LD_LIBRARY_PATH": str(tmp_path), "SFI_CUDA_LIBRARY": "/no/such.so"}
    flags = ["--model", probe_model, "--temperature", 0, make_case(300, seed=0)["prompt"]]
    result = run("run", "--device", device, *flags, env=env)
    if stops:
        assert "on the CPU only with --device cpu" in only_error(result)
    else:
        assert result.returncode == 0, result.stderr
