trap 'warned=yes; signalled=yes; kill -USR1 $!' USR1
trap 'ending=yes; signalled=yes; kill -USR1 $!' TERM
result=0
for ((point = SLURM_ARRAY_TASK_ID; point < POINTS; point += TASKS)); do
    status=75
    if [[ -z $warned$ending ]]; then
        COMMAND --point "$point" &
        # A trap interrupts `wait`, whose status is then not the command's.
        while signalled=; wait $!; status=$?; [[ $signalled ]]; do :; done
    fi
    # 75 means stopped, and ready to resume. 138 means that the warning came before the command could take it.
    if [[ $status == 75 || ( $warned && $status == 138 ) ]]; then
        [[ $ending ]] || scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
        exit "$status"
    fi
    [[ $status == 0 ]] || result=$status
done
exit "$result"
