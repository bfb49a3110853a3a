#!/bin/bash
# Times and checks all-reduce on GPUs, with a rank for each. Submit it from hpccoll's environment:
#     sbatch -N2 --ntasks-per-node=8 --gpus-per-node=8 --partition=NAME jobs/bench_gpu.sbatch
# Words after the script's name go to `hpccoll bench`: all_gather -e 1G
#SBATCH --job-name=hpccoll-bench-gpu
#SBATCH --time=10
#SBATCH --ntasks-per-node=1
# Not --gpus-per-task, which hides a rank's neighbours' GPUs from it and can break CUDA IPC.
#SBATCH --gpus-per-node=1

# job_step picks the launcher for the MPI that mpi4py loads. A rank that dies ends the job.
exec python3 -m hpccoll.bootstrap.job_step \
    python3 -m hpccoll bench --device cuda --maxbytes 128M --stepfactor 8 "$@"
