#!/bin/bash
# Times and checks all-reduce, beside the MPI's own. Submit it from hpccoll's environment:
#     sbatch -N2 --ntasks-per-node=2 jobs/bench.sbatch
# Words after the script's name go to `hpccoll bench`: all_gather -e 256M
#SBATCH --job-name=hpccoll-bench
#SBATCH --time=10

# job_step picks the launcher for the MPI that mpi4py loads. A rank that dies ends the job.
exec python3 -m hpccoll.bootstrap.job_step \
    python3 -m hpccoll bench --maxbytes 16M --stepfactor 8 --compare "$@"
