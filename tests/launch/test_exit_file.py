"""`--exit-file`: no worker waits for a master that has ended."""

import signal

from support.faults import Rig
from support.jobs import PLAIN


def test_a_waiting_worker_hears_of_the_end_but_not_of_a_stop(cli, tmp_path):
    rig = Rig(cli, PLAIN, troubled=False, cluster={"workers": 1})
    rig.env["FEDLOOM_EXIT_FILE"] = "exit"
    master = rig.master()
    master.until("listening on")
    master.signal(signal.SIGTERM)
    master.wait(75)
    worker = rig.worker()
    worker.until("waiting for the master")

    # It listens elsewhere, so the file alone can tell the worker.
    rig.start("master", "--listen", "127.0.0.1:0", "rounds=0", "cluster.workers=0").wait()
    assert "the master has finished the run" in worker.wait()

    rig.master("rounds=many").wait(2)
    assert "the master has failed" in rig.worker().wait(1)

    rig.master().until("listening on")
    assert "joined as" in rig.worker().wait()


def test_a_file_of_another_kind_is_kept_and_a_missing_folder_is_refused(cli):
    rig = Rig(cli, PLAIN, troubled=False)
    assert "something other than an exit code" in rig.master("--exit-file", rig.job).wait(2)
    assert "rounds" in rig.job.read_text()
    assert "--exit-file: cannot write absent/exit" in rig.master("--exit-file", "absent/exit").wait(2)
