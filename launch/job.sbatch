#!/bin/bash
# A fedloom job on Slurm. Edit the resources and the job's name, then: sbatch job.sbatch
# `fedloom slurm JOB --nodes N` prints this script, filled in and without its comments.
#SBATCH --job-name=fedloom
#SBATCH --nodes=3
# The first node has one more task than the others, for the master.
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
# Go on when a node is lost.
#SBATCH --no-kill
# Warn this shell before the time limit, so that the job can checkpoint and go back in the queue.
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A private folder where the tasks find each other. The nodes must share it.
FEDLOOM_NOTES=$(mktemp -d "${FEDLOOM_NOTES:-$HOME}/.fedloom-XXXXXX") || exit
export FEDLOOM_NOTES
# srun passes the warning on to its tasks. SIGTERM means that Slurm is ending or requeueing the job itself.
trap 'warned=yes; kill -USR1 $!' USR1
trap 'ending=yes' TERM

# Task 0 is the master and the others are workers. No task's end may end the rest.
unset SLURM_NTASKS_PER_NODE
srun --ntasks=4 --cpus-per-task=1 --distribution=cyclic --no-kill --kill-on-bad-exit=0 --wait=0 \
    fedloom run job.yaml &
# Bash runs a trap only between commands, and a trap interrupts `wait`.
until wait; do :; done

# srun's own status is that of its worst task, so ask the master. 75 means stopped, and ready to resume.
status=$(cat "$FEDLOOM_NOTES"/*.exit 2>/dev/null || echo "${warned:+75}")
rm -r "$FEDLOOM_NOTES"
if [[ $status == 75 && -z $ending ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "${status:-1}"
