from fedloom.federation.jobs import jobs_of
from support.federation import TABLE, states
from support.jobs import weights, write_job
from support.processes import wait_until

NETS = "from torch import nn\n\n\ndef plain(inputs, outputs):\n    return nn.Linear(inputs, outputs, bias=False)\n"


def test_a_site_that_takes_built_in_jobs_trains_an_own_model_only_once_it_is_approved(consortium, cli, tmp_path):
    site = consortium.site("va", approve="builtin")
    (tmp_path / "nets.py").write_text(NETS)
    job = write_job(tmp_path, TABLE, task={"model": "nets.py:plain"}, cluster={"workers": 1}, eval={"every": 0})
    cli.start("site", "serve", site.folder)
    master = cli.start("master", job, "--federation", "fed")
    wait_until(lambda: states(site))
    assert states(site) == ["pending"]
    (offered,) = jobs_of(site)
    assert "nn.Linear(inputs, outputs, bias=False)" in cli("site", "show", site.folder, offered.id)
    offered.approve()
    master.wait(0)
    assert sorted(weights(tmp_path / "run")) == ["0.sums", "1.weight"]
