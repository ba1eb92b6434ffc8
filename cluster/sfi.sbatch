#!/usr/bin/env bash
# sfi under Slurm, a rank for each task. The arguments are sfi's:
#
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-task 1 --cpus-per-task 8 \
#     sfi.sbatch serve --model MODEL
#
# It goes back to the queue after a failure, and shortly before its time limit. scancel drains it.
# SFI_PROGRAM names sfi if it is not on the PATH. SFI_MAX_REQUEUES bounds the requeues after failures.
#
#SBATCH --job-name=sfi
#SBATCH --cpus-per-task=4
#SBATCH --output=sfi-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
set -euo pipefail

readonly bad_input=2
(($# > 0)) || set -- serve

if [[ " $* " =~ \ --tensor-parallel[=\ ]([1-9][0-9]{0,3})\  ]] && ((${SLURM_NTASKS:-0} % BASH_REMATCH[1] != 0)); then
  echo "sfi.sbatch: error: groups of ${BASH_REMATCH[1]} do not divide the job's $SLURM_NTASKS task(s):" \
    "give sbatch --ntasks-per-node ${BASH_REMATCH[1]}, or a multiple of it" >&2
  exit "$bad_input"
fi

ending=false
requeue() {
  echo "sfi.sbatch: $1: going back to the queue" >&2
  scontrol requeue "$SLURM_JOB_ID"
}
# Slurm itself sends SIGTERM to the ranks, on a requeue too, and this script must outlive their drain.
trap 'ending=true' TERM
trap 'requeue "the time limit is near"' USR1

# InfiniBand needs locked memory, and Slurm passes on the login node's limit, which is often small.
ulimit -Sl "$(ulimit -Hl)"

# Debian's Open MPI is configured without UCX, which is its only way to InfiniBand and RoCE.
if [[ ! -v OMPI_MCA_pml ]] && grep -qs ACTIVE /sys/bus/pci/drivers/mlx*/*/infiniband/*/ports/*/state &&
  [[ $(ompi_info --parsable --param pml all --level 9 2>/dev/null) == *:pml:value:^ucx$'\n'* ]]; then
  export OMPI_MCA_pml=ucx,ob1 OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any
fi

flags=(--mpi=pmix --kill-on-bad-exit)
# srun does not take --cpus-per-task over from sbatch in every version.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || flags+=(--cpus-per-task "$SLURM_CPUS_PER_TASK")
# NCCL cannot reach a GPU that a cgroup hides. Unbound ranks still take one GPU each.
[[ -z ${SLURM_GPUS_PER_TASK:-} && ${SLURM_TRES_PER_TASK:-} != *gpu* ]] || flags+=(--gpu-bind=none)
srun "${flags[@]}" "${SFI_PROGRAM:-sfi}" "$@" &
srun_pid=$!
while kill -0 "$srun_pid" 2>/dev/null; do wait "$srun_pid" || true; done
code=0
wait "$srun_pid" || code=$?

# Slurm's own count includes the requeues at the time limit. After any, a refusal may pass.
if ! $ending && ((code != 0 && (code != bad_input || ${SLURM_RESTART_COUNT:-0} > 0))); then
  failures=sfi-$SLURM_JOB_ID.failures
  count=$(echo "$code" >>"$failures" && wc -l <"$failures") || count=$((${SLURM_RESTART_COUNT:-0} + 1))
  ((count > ${SFI_MAX_REQUEUES:-20})) || requeue "sfi ended with code $code"
fi
exit "$code"
