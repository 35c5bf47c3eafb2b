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
# A signal may reach this script or only the tasks, so that is noted in a file too.
export WORK=$out.work TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600
[[ -s $WORK/stop ]] || rm -f "$WORK/stop"
rm -f "$WORK/ffn_surgery.signalled"
signalled() { mkdir -p "$WORK"; touch "$WORK/stop" "$WORK/ffn_surgery.signalled"; }
# A signal ends `wait` early.
wait_for() { while kill -0 "$1" 2>/dev/null; do wait "$1" || true; done; wait "$1"; }
task() {
  trap signalled TERM
  accelerate launch --machine_rank "$SLURM_NODEID" "$@" &
  wait_for $!
}
trap signalled USR1 TERM

mapfile -t machines < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
srun --kill-on-bad-exit=1 bash -c "$(declare -f signalled wait_for task); task \"\$@\"" - \
  --config_file "${LAYOUT:-configs/accelerate/fsdp2.yaml}" \
  --num_machines "${#machines[@]}" --num_processes $((${#machines[@]} * SLURM_GPUS_ON_NODE)) \
  --main_process_ip "${machines[0]}" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
  scripts/recover.py "$@" &
wait_for $! || true

finished && exit 0
[[ -f $WORK/ffn_surgery.signalled ]] || exit 1
rm "$WORK/ffn_surgery.signalled"
# A job that was cancelled must stay so, and Slurm itself requeues one that it pre-empts.
[[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]] || exit 1
exec scontrol requeue "$SLURM_JOB_ID"
