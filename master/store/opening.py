"""Opening a run: a new one, a fork of another, or one that resumes from its checkpoint."""

import logging
from contextlib import ExitStack
from dataclasses import replace

from fedloom.aggregation.reducer import RunAccess
from fedloom.config import yamlfile
from fedloom.config.changes import scores_are_comparable
from fedloom.config.job import Job
from fedloom.errors import InputError, user_code
from fedloom.evaluation import history
from fedloom.evaluation.direction import say_guess
from fedloom.evaluation.metrics import metrics_of
from fedloom.master.schedules.clock import check_seconds_file
from fedloom.master.sites import Sites
from fedloom.master.store import migrate
from fedloom.master.store.arrivals import check_replay
from fedloom.master.store.checkpoints import Checkpoints
from fedloom.master.store.client_states import ClientStates
from fedloom.master.store.folder import RunFolder
from fedloom.master.store.fork import Fork, check_apart
from fedloom.master.store.progress import Progress
from fedloom.master.store.run import Run
from fedloom.master.store.settling import Settled, file_checksums, settle_new, settle_resume, warn_of_edits
from fedloom.model.devices import configure_torch
from fedloom.model.layout import SEGMENTS
from fedloom.model.seeding import derive, seed_all
from fedloom.program import Program
from fedloom.system.files import write_file

log = logging.getLogger("fedloom")


def open_run(
    program: Program, overwrite: bool, sites: Sites, cleanup: ExitStack, launched: bool = False, federated: bool = False
) -> Run:
    """Checks all that it can before it changes a stored run. `launched` workers share the master's folders."""
    job = program.job
    check_replay(job)
    check_seconds_file(job)
    check_apart(job)
    configure_torch(job)
    task = program.build_task()
    with user_code("the task's metrics()"):
        metrics = metrics_of(task)
    if overwrite and job.init and job.init.is_relative_to(job.out):
        raise InputError("--overwrite would delete the model that 'init' names. Choose another 'out'.")
    algorithm = program.algorithm.build()

    folder = RunFolder(job.out, overwrite)
    cleanup.callback(folder.close)
    states = ClientStates(folder.checkpoints / "clients", folder.scratch)
    checkpoints = Checkpoints(folder.checkpoints, states, job.checkpoint, folder.check)
    cleanup.callback(checkpoints.close)

    files = file_checksums(program)
    stored = None if overwrite else _find_stored(folder, checkpoints)
    fork = None
    if stored:
        settled = settle_resume(program, algorithm, stored, files)
        _check_resume(settled, stored)
        warn_of_edits(stored, files)
    elif job.fork:
        fork = Fork(program, algorithm, files)
        settled = fork.settled
    else:
        settled = settle_new(program, algorithm)
    job = settled.job
    _check_schedules(job, fork.progress if fork else stored)

    program = replace(program, job=job)
    run = Run(program, task, metrics, algorithm, folder, states, checkpoints, sites, resumes=stored is not None)
    if stored and launched:  # its workers would refuse only after the run had changed
        run.plan.budgets.check_site_folder(folder.site_privacy)
    weighting = run.plan.weighting
    if weighting.metric and not weighting.mode:
        say_guess(weighting.metric, "server.weighting.mode")

    if fork:
        stored = _begin_fork(run, fork, files)
    if stored:
        stored.defaults = settled.defaults
        _resume(run, stored, files)
        sites.count_as_gone(stored.gone)
    else:
        run.progress.files = files
        run.progress.defaults = settled.defaults
        _begin(run, overwrite, federated)

    sites.must_abandon = run.roster.leaving
    if not run.plan.global_model_is_whole and job.eval.every:
        log.info("with client.local, the global model is not whole, so only clients' own models are scored")
    run.model.release_memory()
    write_file(folder.job, [yamlfile.dump(job.plain()).encode()])
    return run


def _find_stored(folder: RunFolder, checkpoints: Checkpoints) -> Progress | None:
    """The checkpoint to resume from. None if the run starts afresh."""
    if folder.analysis.exists():
        raise InputError(f"{folder.path} holds an analysis. Choose another 'out', or replace it with --overwrite.")
    stored = checkpoints.find()
    finished = folder.model.exists()
    if stored is None:
        if finished:
            raise InputError(f"{folder.path} holds a model but no checkpoint. Pass --overwrite to replace it.")
        if any(line["round"] for line in history.read_history(folder.metrics)):
            log.warning("the run in %s has no checkpoint, so it starts again", folder.path)
        return None
    if finished or (stored.round and stored.trained):
        return stored
    return None  # nothing was trained, so the job may still be mended in any way


def _check_resume(settled: Settled, stored: Progress) -> None:
    job = settled.job
    if settled.changes:
        raise InputError(
            f"cannot resume the run in {job.out}: {'; '.join(settled.changes)}. "
            "Undo that, choose another 'out', or start again with --overwrite."
        )
    if job.rounds < stored.round:
        raise InputError(
            f"rounds is {job.rounds}, but the run in {job.out} has done {stored.round}. "
            "Raise it, choose another 'out', or start again with --overwrite."
        )


def _check_schedules(job: Job, stored: Progress | None) -> None:
    """Past its end, a cosine with no floor trains at rate 0."""
    for side in ("client", "server"):
        schedule = getattr(job, side).schedule
        if schedule.name == "cosine" and not schedule.floor and job.rounds > schedule.rounds:
            problem = (
                f"the {side}'s cosine schedule ends at round {schedule.rounds}, so later rounds would train at rate 0. "
                f"Set {side}.schedule.rounds={job.rounds} to stretch it over the whole run"
            )
            if stored and job.rounds > stored.job["rounds"]:
                raise InputError(f"{problem}.")
            log.warning("%s", problem)


def _begin(run: Run, overwrite: bool, federated: bool) -> None:
    """The user's code runs first, so that an error in it leaves an earlier run in the folder as it was."""
    folder = run.folder
    run.plan.reducer.check_new_run()
    run.progress.name = folder.run_name()
    run.model.begin()
    seed_all(derive(run.job.seed, "server", 0))
    with user_code("the algorithm's start()"):
        run.plan.check_model(run.server.model)
        run.plan.algorithm.start(run.server)
        run.server._separate()
    folder.clear(keep_privacy=not overwrite, name=run.progress.name)
    # A federation's sites count each run's sums by its name.
    if overwrite and (federated or run.plan.budgets.counts_by_run_name):
        run.progress.name = folder.new_name()
    run.model.store()
    write_file(folder.metrics, [])
    _open_reducer(run)
    if run.spent:
        run.spent.begin()


def _open_reducer(run: Run) -> None:
    checkpoints = run.checkpoints
    checkpoints.each_round = run.plan.reducer.checkpoints_each_round
    access = RunAccess(
        run.progress.name,
        run.folder.path,
        run.folder.scratch,
        run.progress.round,
        run.server.state,
        run.folder.check,
        lambda: checkpoints.rounds,
        checkpoints.wait,
    )
    run.plan.reducer.open(access)


def _begin_fork(run: Run, fork: Fork, files: dict[str, int]) -> Progress | None:
    """Write the fork's first checkpoint, and give it.

    The checkpoint comes last. So a fork that is refused or cut short is made anew by the next attempt.
    """
    folder = run.folder
    server = run.server
    folder.clear(keep_privacy=False, name=folder.run_name())
    name = folder.new_name()
    copied = fork.copy_files(run.plan, name)
    run.model.restore()
    tensors = fork.tensors()
    if fork.changes_algorithm:  # it starts on the checkpoint's model, and adds its own state to that
        run.model.get().load({role: tensors[f"state/{role}"] for role in SEGMENTS if f"state/{role}" in tensors})
        seed_all(derive(run.job.seed, "server", 0))
        with user_code("the algorithm's start()"):
            run.plan.algorithm.start(server)
            server._separate()
        tensors = server.snapshot() | tensors
    with user_code("the algorithm's uploads()"):
        run.plan.check_model(server.model)
    run.states.roll_back(fork.round, fork.digest)
    if run.spent:
        run.spent.begin()
    fork.announce()
    run.checkpoints.save(run.to_store(fork.first_progress(files, name)), tensors, copied, wait=True)
    return run.checkpoints.find()


def _resume(run: Run, stored: Progress, files: dict[str, int]) -> None:
    job = run.job
    folder = run.folder
    run.progress = replace(stored, job=job.plain(), files=stored.files | files)
    run.model.restore()
    with user_code("the algorithm's uploads()"):
        run.plan.check_model(run.server.model)
    if stored.round:
        run.roster.restore(stored.round, stored.roster_changes)
    run.server.restore(run.checkpoints.roll_back(stored))
    _open_reducer(run)
    migrate.complete_run(run.progress, run.plan, run.best)
    _resume_history(run)

    was = Job.model_validate(stored.job)
    if not scores_are_comparable(job, was):
        run.monitor.start_afresh(stored.round + 1, "the settings under 'eval' have changed")
        run.progress.monitor = run.monitor.snapshot()
    run.best.roll_back(run.progress.best)
    folder.summary.unlink(missing_ok=True)
    folder.checksums.unlink(missing_ok=True)
    if folder.best.exists() and (was.stop.metric, was.stop.mode) != (job.stop.metric, job.stop.mode):
        log.warning("%s stays the choice of the old stop.metric, until a new round is best", folder.best)
    log.info("resuming %s after round %d", folder.path, stored.round)


def _resume_history(run: Run) -> None:
    """The rules under `stop` go on from the checkpoint. Only if they have changed do they read the lines again."""
    path = run.folder.metrics
    progress = run.progress
    whole = history.roll_back(path, progress.last_recorded) == progress.history_crc
    if not run.monitor.restore(progress.monitor):
        if not whole and (run.job.stop.patience or run.folder.best.exists()):
            raise history.needed_by_rules(path)
        for line in history.read_history(path):
            run.monitor.watch(line)
        progress.monitor = run.monitor.snapshot()
    if not whole:
        history.warn_of_damage(path, progress.last_recorded)
