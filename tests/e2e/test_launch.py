"""The launcher on one host, and what `cmake --install` puts in place."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import httpx
import pytest

from support.probe import make_case
from support.processes import BUILD, ROOT, children, run, small_disk, wait_until


@pytest.fixture
def launch(tmp_path):
    """With an mpirun that prints its hostfile, and ends with each of `codes` in turn."""

    def with_mock(*args, codes=(0,)):
        (tmp_path / "codes").write_text("".join(f"{code}\n" for code in codes))
        (tmp_path / "mpirun").write_text(
            '#!/bin/sh\n[ "$1" != --version ] || exit 0\n'
            'for word; do [ "$last" != --hostfile ] || cat "$word"; last=$word; done\n'
            'read -r code <codes; sed -i 1d codes; exit "$code"\n'
        )
        (tmp_path / "mpirun").chmod(0o755)
        return subprocess.run(
            [ROOT / "cluster/launch", "--interface=any", "--program", BUILD / "sfi", *args],
            env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
        )

    return with_mock


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_hostfiles_as_people_save_them(launch, tmp_path, encoding, newline):
    lines = ["a", "", "# café", "  b.x\tslots = 8  # two more below", "b.x:2", "me@c", "a"]
    (tmp_path / "my hosts").write_bytes(newline.join(lines).encode(encoding))
    result = launch("--hostfile", "my hosts", "serve")
    assert result.stdout.splitlines() == ["a slots=2", "b.x slots=10", "me@c slots=1"]


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("a\nb slots=0", [], "line 2 of hosts"),
        ("-oProxyCommand=x", [], "line 1 of hosts"),
        ("# none", [], "names no host"),
        ("a", ["--ranks", "2"], "not both"),
        ("a", ["--restarts", "a[$(x)]"], "must be a count"),
        ("a", ["--model", "m"], "after its command"),
        ("a", ["--program", "missing"], "no program missing"),
    ],
)
def test_bad_input_is_refused(launch, tmp_path, content, flags, words):
    (tmp_path / "hosts").write_text(content)
    result = launch("--hostfile", "hosts", *flags, "serve")
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flags", "codes", "pauses"),
    [
        ([], [137, 2, 0], ["1", "2"]),
        ([], [2], []),
        (["--restarts", "1"], [1, 1], ["1"]),
    ],
)
def test_failures_are_retried_with_back_off_but_bad_input_is_not(launch, flags, codes, pauses):
    result = launch(*flags, "serve", codes=codes)
    assert result.returncode == codes[-1]
    assert re.findall(r"again in (\d+) s", result.stderr) == pauses


@pytest.mark.parametrize("command", [["run", "Why?"], ["batch", "-i", "-", "-o", "out"]])
def test_what_may_have_read_a_pipe_is_not_started_again(launch, command):
    assert launch(*command, codes=[1, 0]).returncode == 1


@pytest.mark.parametrize(
    "launcher", [["scripts/mpirun", "-np", "1"], ["cluster/launch", "--ranks", "1", "--program"]]
)
def test_half_a_line_of_an_answer_stays_on_standard_output(launcher, tmp_path):
    script = tmp_path / "answer"
    script.write_text("printf half; sleep 0.2; echo log >&2; sleep 0.2; echo")
    args = [*launcher, "/bin/sh", script]
    assert subprocess.check_output(args, stdin=subprocess.DEVNULL, cwd=ROOT) == b"half\n"


def test_a_colon_among_the_arguments_reaches_every_rank():
    words = ["[%s]", "--stop", ":", "", "+a  'b' \"$c\"", ":"]
    launch = [ROOT / "cluster/launch", "--ranks", "2", "--program", "/usr/bin/printf", *words]
    printed = subprocess.check_output(launch, stdin=subprocess.DEVNULL, text=True)
    assert printed == 2 * "".join(f"[{word}]" for word in words[1:])


@pytest.mark.parametrize("flag", [["--tensor-parallel", "3"], ["--tensor-parallel=3"]])
def test_both_launchers_know_of_groups(flag):
    words = ["x", "--device", "cpu", *flag]
    launch = [ROOT / "cluster/launch", "--cpu-ranks", "2", "--program", "/bin/echo", *words]
    assert len(subprocess.check_output(launch, stdin=subprocess.DEVNULL).splitlines()) == 3
    script = ["bash", ROOT / "cluster/sfi.sbatch", "serve", *flag]
    env = os.environ | {"SLURM_NTASKS": "4"}
    result = subprocess.run(script, env=env, capture_output=True, text=True)
    assert (result.returncode, "--ntasks-per-node 3" in result.stderr) == (2, True)


def write_scripts(folder, **texts):
    """Returns an environment in which they are found first."""
    for name, text in texts.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("command", "port", "layer"),
    [
        (["launch", "--interface=any", "--hostfile=hosts"], "4: ACTIVE", "ucx,ob1"),
        (["launch", "--interface=any", "--hostfile=hosts"], "1: DOWN", ""),
        (["launch", "--interface=any", "--hostfile=hosts", "--tcp"], "4: ACTIVE", "ob1"),
        (["sfi.sbatch"], "4: ACTIVE", "ucx,ob1"),
        (["sfi.sbatch"], "1: DOWN", ""),
    ],
)
def test_infiniband_is_used_although_debian_turns_it_off(tmp_path, command, port, layer):
    (tmp_path / "hosts").write_text("a\nb\n")
    show = 'echo "$OMPI_MCA_pml"'
    debian = "echo mca:pml:base:param:pml:value:^ucx; echo mca:pml:base:param:pml:source:file"
    env = write_scripts(tmp_path, mpirun=show, srun=show, ompi_info=debian, sfi="")
    folder = "/sys/bus/pci/drivers/mlx5_core/0000:01:00.0/infiniband/mlx5_0/ports/1"
    adapter = ["sh", "-c", f'mkdir -p {folder} && echo {port} >{folder}/state && exec "$@"', "sh"]
    script = ["bash", ROOT / "cluster" / command[0], *command[1:], "serve"]
    printed = subprocess.check_output(
        [*small_disk("/sys/bus", "1m"), *adapter, *script], env=env, cwd=tmp_path, text=True
    )
    assert printed == layer + "\n"


def test_the_batch_script_gives_ranks_cpus_locked_memory_and_their_peers_gpus(tmp_path):
    script = ROOT / "cluster/sfi.sbatch"
    cpus = re.search(r"^#SBATCH --cpus-per-task=(\d+)$", script.read_text(), re.MULTILINE)[1]
    env = write_scripts(tmp_path, srun='echo "$@"; ulimit -Sl; ulimit -Hl')
    flags, soft, hard = subprocess.check_output(
        ["prlimit", "--memlock=0:", "bash", script],
        env=env | {"SLURM_CPUS_PER_TASK": cpus, "SLURM_GPUS_PER_TASK": "1"},
        text=True,
    ).splitlines()
    assert int(cpus) > 1
    assert f"--cpus-per-task {cpus} --gpu-bind=none" in flags
    assert soft == hard


def test_no_run_path_has_an_empty_entry():
    for file in (BUILD / "sfi", *BUILD.glob("libsfi_cuda.so")):
        dynamic = subprocess.check_output(["readelf", "-d", file], text=True)
        for path in re.findall(r"PATH\).*\[(.*)\]", dynamic):
            assert "" not in path.split(":"), file


def test_a_bundled_program_finds_the_libraries_in_nvidias_wheels(tmp_path):
    wheels = [tmp_path / "my site/nvidia" / name / "lib" for name in ("cu13", "nccl")]
    for folder in (*wheels, tmp_path / "bin", tmp_path / "libexec"):
        folder.mkdir(parents=True)
    shutil.copy(ROOT / "cluster/bundled", tmp_path / "bin/sfi")
    (tmp_path / "libexec/libsfi_cuda.so").touch()
    write_scripts(tmp_path / "libexec", sfi='printf %s "$LD_LIBRARY_PATH"')
    env = os.environ | {"PYTHONPATH": str(tmp_path / "my site")}
    path = subprocess.check_output(tmp_path / "bin/sfi", env=env, text=True).split(":")
    assert set(map(str, wheels)) <= set(path)
    assert "" not in path


def test_an_installed_server_hides_its_key_and_drains_on_ctrl_c(probe_model, tmp_path):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", tmp_path], check=True)
    version = subprocess.check_output([tmp_path / "bin/sfi", "--version"], text=True)
    assert version == run("--version").stdout
    assert "not installed" not in version
    assert re.search(r"^MPI: Open MPI v\d.*\nUCX: \d", version, re.MULTILINE)

    case, log = make_case(3000, seed=0), tmp_path / "log"
    flags = ["--ranks", "2", "serve", "--model", probe_model, "--port", "0", "--api-key", "s3 $x"]
    # Tests that a script runs in the background inherit an ignored SIGINT.
    launch = ["env", "--default-signal=INT", tmp_path / "bin/sfi-launch", *flags]
    with log.open("w") as file:
        launcher = subprocess.Popen(launch, stderr=file, cwd=tmp_path, start_new_session=True)
    try:
        url = wait_until(lambda: re.search(r"ready on (\S+)", log.read_text()))[1]
        (mpirun,) = children(launcher.pid)
        for pid in (launcher.pid, mpirun, *children(mpirun)):
            assert b"s3 $x" not in Path(f"/proc/{pid}/cmdline").read_bytes()
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            assert client.get("/v1/models").status_code == 401
            client.headers["Authorization"] = "Bearer s3 $x"
            body = {"prompt": case["prompt"], "temperature": 0, "max_tokens": 100}
            reply = client.post("/v1/completions", json=body).json()
            assert reply["choices"][0]["text"] == case["answer"]
            metrics = client.get("/metrics").text
        os.killpg(launcher.pid, signal.SIGINT)  # as a terminal does
        assert launcher.wait(60) == 0
        assert "draining" in log.read_text()
    finally:
        launcher.kill()

    dashboard = json.loads((tmp_path / "share/sfi/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    charted = set(re.findall(r"sfi_\w+", " ".join(queries)))
    assert charted
    assert charted <= set(re.findall(r"^sfi_\w+", metrics, re.MULTILINE))
