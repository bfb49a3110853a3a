#!/bin/bash
# Runs a program that saves a checkpoint when SLURM signals it, as preemptible.py does:
#     sbatch -N2 --ntasks-per-node=4 jobs/preemptible.sbatch jobs/preemptible.py checkpoints
#SBATCH --job-name=hpccoll
#SBATCH --time=1:00:00
# A job that was stopped runs again from the top, and keeps the earlier output.
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit. B: sends it to the launcher alone, which passes it on to the
# ranks; without B: it would also reach an mpiexec's daemons.
#SBATCH --signal=B:USR1@300
set -eo pipefail

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
export PYTHONUNBUFFERED=1

# Keep the exec: the signal would end a shell that waits for the launcher, and with it the job.
exec python3 -m hpccoll.bootstrap.job_step python3 "${@:?name a program after the script}"
