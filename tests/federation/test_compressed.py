from support.federation import TABLE, audit
from support.jobs import lines, write_job


def test_a_site_keeps_its_residual_and_gets_only_steps(consortium, cli, tmp_path):
    site = consortium.site("va", approve="builtin")
    compression = {"name": "int4", "error_feedback": True, "download": True}
    job = write_job(tmp_path, TABLE, compression=compression, cluster={"workers": 1}, eval={"every": 0})
    cli.start("site", "serve", site.folder)
    cli("master", job, "--federation", "fed")
    first, *later = lines(tmp_path / "run")
    assert {(line["bytes_up"], line["bytes_down"]) for line in later} == {
        (first["client_bytes_up"], first["client_bytes_down"])
    }
    assert [line["kind"] for line in audit(site.folder, "upload")] == ["train"] * 3
