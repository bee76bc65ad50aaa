#!/bin/bash
# Any trainer, over as many time slots as it needs. Submit it with the command:
#   sbatch examples/train.sbatch python train_graph.py --train_data molecules.csv --output_dir runs/molecules
#SBATCH --time=04:00:00
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

job=$SLURM_JOB_ID
if [[ -n $SLURM_ARRAY_JOB_ID ]]; then  # the plain id of one task can stand for the whole array
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# USR1 is the warning before the time limit. TERM may be scancel, so it never leads to a requeue.
warned=false cancelled=false
"$@" &
trainer=$!
trap 'warned=true interrupted=true; kill -USR1 $trainer' USR1
trap 'cancelled=true interrupted=true; kill -TERM $trainer' TERM

interrupted=true
while $interrupted; do  # a trap makes wait return early
    interrupted=false
    wait $trainer
    status=$?
done

# 75: saved and stopped. 138: the warning came while Python was still starting.
if $warned && ! $cancelled && ((status == 75 || status == 138)); then
    scontrol requeue "$job"
fi
exit $status
