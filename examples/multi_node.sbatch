#!/bin/bash
# One process per GPU on several nodes, which must share the run's folder. Submit it with the script, less "python":
#   sbatch examples/multi_node.sbatch runs/clicks train_autofis.py --train_data clicks.csv
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

folder=$1
shift
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${PROCESSES:-gpu}" --shutdown-timeout 100 \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" "$@" --output_dir "$folder" &

# USR1 would kill torchrun, which passes TERM on to the ranks. This scancel signals the step, and leaves the job running.
warned=false cancelled=false
trap 'warned=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'cancelled=true' TERM
until wait; do :; done

# torchrun hides the ranks' exit status, so the run's summary says how it ended.
grep -qs '"status": "finished"' "$folder/summary.json" && exit 0
if $warned && ! $cancelled; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit 1
