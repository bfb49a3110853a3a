#!/bin/bash
# Runs your own program. Copy it and edit it, or submit it as it is from hpccoll's environment:
#     sbatch -N2 --ntasks-per-node=4 --cpus-per-task=2 jobs/program.sbatch train.py --epochs 3
#SBATCH --job-name=hpccoll
#SBATCH --time=1:00:00
set -eo pipefail

# The job inherits the environment that it was submitted from. To set one up here instead:
# module load openmpi
# source "$HOME/venv/bin/activate"

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
export PYTHONUNBUFFERED=1  # or a rank that is killed takes its last lines with it
# export HPCCOLL_TIMEOUT=600  # seconds that a call may wait without progress

# job_step picks the launcher for the MPI that mpi4py loads. A rank that dies ends the job.
exec python3 -m hpccoll.bootstrap.job_step python3 "${@:?name a program after the script}"
