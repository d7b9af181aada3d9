trap 'warned=yes; signalled=yes; kill -USR1 $!' USR1
trap 'ending=yes; signalled=yes; kill -USR1 $!' TERM
COMMAND --point "$SLURM_ARRAY_TASK_ID" &
# A trap interrupts `wait`, whose status is then not the command's.
while signalled=; wait $!; status=$?; [[ $signalled ]]; do :; done

# 75 means stopped, and ready to resume. 138 means that the warning came before the command could take it.
if [[ -z $ending && ( $status == 75 || ( $warned && $status == 138 ) ) ]]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
exit "$status"
