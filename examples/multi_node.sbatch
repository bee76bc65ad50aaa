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
job=$SLURM_JOB_ID
if [[ -n $SLURM_ARRAY_JOB_ID ]]; then  # the plain id of one task can stand for the whole array
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# The ranks get this many seconds to save. Older releases of torch ignore it, and allow 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=100
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# In SLURM 22.05 to 23.02, srun does not inherit the number of CPUs.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${PROCESSES:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" "$@" --output_dir "$folder" &
launcher=$!

# USR1 would kill torchrun, which passes TERM on to the ranks. This scancel signals the step, and leaves the job running.
warned=false cancelled=false
trap 'warned=true interrupted=true; scancel --signal=TERM "$job"' USR1
trap 'cancelled=true interrupted=true' TERM

interrupted=true
while $interrupted; do  # a trap makes wait return early
    interrupted=false
    wait $launcher
    status=$?
done

# torchrun gives 0 only if every rank has finished. It does not tell a stop from a failure.
if ((status != 0)) && $warned && ! $cancelled; then
    scontrol requeue "$job"
fi
exit $status
