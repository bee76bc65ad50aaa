#!/bin/bash
# One run per learning rate, each in its own folder. Submit it from the project's root, and compare when all are done:
#   sbatch examples/sweep.sbatch python train_graph.py --train_data molecules.csv
#   python examples/compare.py runs/sweep/*
#SBATCH --array=0-2
#SBATCH --time=04:00:00
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

flag=lr
values=(0.001 0.002 0.004)
value=${values[$SLURM_ARRAY_TASK_ID]}
source examples/train.sbatch "$@" "--$flag" "$value" --output_dir "runs/sweep/$flag-$value"
