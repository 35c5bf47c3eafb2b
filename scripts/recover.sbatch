#!/usr/bin/env bash
# Recovery under Slurm. It saves ahead of the time limit and requeues itself until OUT exists.
#
#   sbatch --nodes 8 scripts/recover.sbatch CONVERTED OUT --data corpus.jsonl --tokens 1e9 ...
#
# Submit it from the checkout, with its environment active. LAYOUT names another accelerate file.
#
#SBATCH --job-name=recover
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=8:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
out=${2%/}
finished() { [[ -f $out/report.json ]]; }
finished && exit 0

# The launcher would die of SIGUSR1 without passing it on, so the processes are told by a file.
[[ -s $out.work/stop ]] || rm -f "$out.work/stop"
requeue=
trap 'requeue=1; mkdir -p "$out.work"; touch "$out.work/stop"' USR1
# At pre-emption Slurm signals the processes, and requeues the job itself. Wait while they save.
trap : TERM
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600

mapfile -t machines < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# shellcheck disable=SC2016  # Each machine expands its own rank.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' - \
  --config_file "${LAYOUT:-configs/accelerate/fsdp2.yaml}" \
  --num_machines "${#machines[@]}" --num_processes $((${#machines[@]} * SLURM_GPUS_ON_NODE)) \
  --main_process_ip "${machines[0]}" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
  scripts/recover.py "$@" &
# A signal ends `wait` early.
while kill -0 $! 2>/dev/null; do wait $! || true; done

finished && exit 0
[[ $requeue ]] && exec scontrol requeue "$SLURM_JOB_ID"
exit 1
