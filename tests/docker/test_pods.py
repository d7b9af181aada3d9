"""The pods of `fedloom kubernetes`, each as a container with its command, variables, user and volumes."""

import pytest
import yaml

from support.docker import BUILD_PATIENCE, allow_rounds, docker, let_anyone_read, write_held_job
from support.jobs import bits

pytestmark = [pytest.mark.docker, pytest.mark.timeout(BUILD_PATIENCE)]


class Node:
    """Does a node's part. `claims` has the folders of those that the manifests do not make."""

    def __init__(self, project, manifests, claims):
        self._project, self._claims, self._network = project, claims, project.network()
        self._objects = {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(manifests)}

    def of_kind(self, kind):
        return [one for one in self._objects.values() if one["kind"] == kind]

    def _source(self, volume):
        if "configMap" in volume:
            files = self._objects["ConfigMap", volume["configMap"]["name"]]["data"]
            folder = self._project.folder / volume["configMap"]["name"]
            folder.mkdir(exist_ok=True)
            for item in volume["configMap"]["items"]:
                if not (folder / item["path"]).exists():
                    (folder / item["path"]).write_text(files[item["key"]])
            let_anyone_read(folder)
            return folder
        claim = volume["persistentVolumeClaim"]["claimName"]
        return self._project.volume(claim) if ("PersistentVolumeClaim", claim) in self._objects else self._claims[claim]

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        secret = variable["valueFrom"]["secretKeyRef"]
        return self._objects["Secret", secret["name"]]["stringData"][secret["key"]]

    def start(self, job):
        pod = job["spec"]["template"]
        [container] = pod["spec"]["containers"]
        [program] = container["command"]
        assert container["image"] == self._project.image
        options = [f"--entrypoint={program}", f"--user={pod['spec']['securityContext']['runAsUser']}", "--cap-drop=ALL"]
        options += [f"--env={variable['name']}={self._value(variable)}" for variable in container["env"]]
        for service in self.of_kind("Service"):
            if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
                options.append(f"--network-alias={service['metadata']['name']}")
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            if "emptyDir" in volume:
                options.append(f"--tmpfs={mount['mountPath']}")
            else:
                mode = "ro" if mount.get("readOnly") else "rw"
                options.append(f"--volume={self._source(volume)}:{mount['mountPath']}:{mode}")
        return self._project.start(*container["args"], options=options, network=self._network)


def test_new_pods_resume_the_run_to_the_same_bits(project, cli, tmp_path, held_bits):
    job = write_held_job(tmp_path / "job", algorithm={"name": "held.py:Held", "gate": "/data/gate"})
    data = tmp_path / "data"
    data.mkdir()
    let_anyone_read(data)
    allow_rounds(data, 3)
    manifests = cli("kubernetes", job, "--image", project.image, "--workers", "1", "--data", "gates")
    node = Node(project, manifests, {"gates": data})
    jobs = node.of_kind("Job")

    master, worker = map(node.start, jobs)
    master.until_figures(round=3, workers=1)
    [container] = jobs[0]["spec"]["template"]["spec"]["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        master.until_page(container[probe]["httpGet"]["port"], container[probe]["httpGet"]["path"], "ok")
    for evicted in (worker, master):
        docker("kill", "--signal=TERM", evicted.name)
        evicted.wait(75)
        docker("rm", evicted.name)

    allow_rounds(data, 6)
    master, worker = map(node.start, jobs)
    assert "after round 3" in master.wait()
    worker.wait()
    assert bits(master.copy("/app/runs/run", tmp_path / "run")) == held_bits
