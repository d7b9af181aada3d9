"""`fedloom kubernetes`: the manifests of a master and its workers."""

import base64
import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml

from fedloom.config.components import by_worker
from fedloom.config.jobfile import JobFile, load_job
from fedloom.errors import InputError, StoppedError
from fedloom.launch.load import program_of
from fedloom.launch.shipping import JOB_FILE, Shipment, relative_paths, ship
from fedloom.plan import Plan
from fedloom.program import Program
from fedloom.transport.access import TOKEN_VARIABLE

Manifest = dict[str, Any]

_JOB = "/job"
_DATA = "/data"
_RUNS = "/app/runs"
_PORT = 50051
_METRICS_PORT = 9090
#: The user of docker/Dockerfile.
_USER = 10001
#: How often the master, or one worker, may crash. A stop or an eviction does not count.
_CRASHES = 6
#: `kubectl apply` keeps a copy of an object in an annotation, which holds 256 KiB.
_MAX_JOB_BYTES = 250_000
#: With its prefix, its suffixes and a worker's index, a name must stay within a host name's 63 characters.
_MAX_NAME = 30


@dataclass(frozen=True)
class KubernetesOptions:
    """The command's options."""

    image: str
    #: For each worker.
    gpus: int
    #: The size of each volume.
    storage: str
    #: The claim that holds the data.
    data: str | None


def manifests(job_file: Path, overrides: list[str], options: KubernetesOptions) -> str:
    found = load_job(job_file, overrides)
    _check_options(options, found)
    program = program_of(found)
    for key, path in relative_paths(found, program):
        raise InputError(
            f"{key} is {path}, which no pod can see. Put it in a volume, name that volume's claim with --data, "
            f"and give its place there, as in {key}={_DATA}/{Path(path).name}"
        )
    run = _Manifests(program, ship(job_file, found, program, _JOB), overrides, options)
    return yaml.dump_all(run.objects(), Dumper=_ManifestDumper, sort_keys=False, width=120)


def _check_options(options: KubernetesOptions, found: JobFile) -> None:
    cluster = found.job.cluster
    if not re.fullmatch(r"\w[\w./:@-]*", options.image, re.ASCII):
        raise InputError(f"--image: {options.image!r:.80} is not an image's name. Write REGISTRY/NAME:TAG.")
    if not re.fullmatch(r"[1-9][0-9]{0,5}[MGT]i?", options.storage):
        raise InputError(f"--storage: {options.storage!r:.80} is not a size. Write one such as 500Mi, 20Gi or 1Ti.")
    if options.data is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", options.data):
        raise InputError(f"--data: {options.data!r:.80} is not a claim's name. `kubectl get pvc` lists them.")
    if not cluster.workers:
        raise InputError("cluster.workers is 0, but a master needs workers. Say how many, with --workers N.")
    if cluster.site_dir:
        raise InputError("the workers get a volume for what they keep, so remove cluster.site_dir.")
    if cluster.transport == "nccl":
        raise InputError("cluster.transport: nccl needs a GPU at the master, which gets none. Use gloo or grpc.")
    wanted = cluster.gpus_per_worker(options.gpus)
    if options.gpus not in (0, wanted):
        raise InputError(f"--gpus counts for each worker, and this job's would use {wanted}. Pass --gpus {wanted}.")
    if cluster.device.startswith("cuda") and not options.gpus:
        raise InputError(f"cluster.device is {cluster.device}. Give each worker its GPUs, with --gpus {wanted or 'N'}.")
    if cluster.device == "cpu" and options.gpus:
        raise InputError("cluster.device is cpu, so the GPUs would stay idle. Set it to auto, or leave out --gpus.")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def _name_of(run: str) -> str:
    """A name that Kubernetes takes. Different names stay different, or their runs would share a volume."""
    plain = re.sub(r"[^a-z0-9]+", "-", run.lower())[:_MAX_NAME].strip("-")
    if run and plain == run:
        return run
    return f"{plain}-{_digest(run)}".lstrip("-")


def _no_layout() -> NoReturn:
    raise NotImplementedError("no model is built for the manifests")


def _workers_keep_files(program: Program) -> bool:
    """Whether the workers have clients' state or secrets that must outlast a pod."""
    return Plan(program.job, program.algorithm.build(), _no_layout).needs_site_folder


class _Manifests:
    def __init__(self, program: Program, shipment: Shipment, overrides: list[str], options: KubernetesOptions) -> None:
        self._job = program.job
        self._options = options
        self._keeps_files = _workers_keep_files(program)
        run = _name_of(program.job.out.name)
        self._name = f"fedloom-{run}"
        self._overrides = [*overrides, *shipment.overrides, f"out={_RUNS}/{run}"]
        self._keys = {path: _key_of(path) for path in shipment.files}
        self._files = self._config_map(shipment)
        # A new token has a new name, so that applying the manifests again cannot change it under a running master.
        self._token = self._object("v1", "Secret", f"token-{secrets.token_hex(4)}", immutable=True)
        self._token["stringData"] = {"token": secrets.token_hex(32)}

    def objects(self) -> list[Manifest]:
        claims = [self._claim("master", "ReadWriteOnce")]
        if self._keeps_files:  # replicas must see the same files
            claims.append(self._claim("worker", "ReadWriteMany" if self._job.cluster.workers > 1 else "ReadWriteOnce"))
        return [self._token, self._files, *claims, self._service(), self._master(), self._workers()]

    def _labels(self, role: str | None = None) -> dict[str, str]:
        labels = {"app.kubernetes.io/name": "fedloom", "app.kubernetes.io/instance": self._name}
        return labels | {"app.kubernetes.io/component": role} if role else labels

    def _object(self, version: str, kind: str, suffix: str, **body: Any) -> Manifest:
        metadata = {"name": f"{self._name}-{suffix}", "labels": self._labels()}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}

    def _config_map(self, shipment: Shipment) -> Manifest:
        body: dict[str, dict[str, str]] = {}
        for path, content in sorted(shipment.files.items()):
            try:
                section = "data"
                text = content.decode()
            except UnicodeDecodeError:
                section = "binaryData"
                text = base64.b64encode(content).decode()
            body.setdefault(section, {})[self._keys[path]] = text
        if len(json.dumps(body)) > _MAX_JOB_BYTES:
            raise InputError(
                f"the job and its code have over {_MAX_JOB_BYTES // 1000} kB, which is all that kubectl can apply. "
                "Install the code in the image, and name it as module:Class."
            )
        return self._object("v1", "ConfigMap", f"job-{_digest(json.dumps(body))}", immutable=True, **body)

    def _claim(self, role: str, access: str) -> Manifest:
        spec = {"accessModes": [access], "resources": {"requests": {"storage": self._options.storage}}}
        return self._object("v1", "PersistentVolumeClaim", role, spec=spec)

    def _service(self) -> Manifest:
        """A headless service, since each worker's link has a port of its own on the master's pod."""
        spec = {
            "clusterIP": "None",
            # A master that finds its run finished may end before its first probe.
            "publishNotReadyAddresses": True,
            "selector": self._labels("master"),
            "ports": [{"name": "grpc", "port": _PORT}, {"name": "metrics", "port": _METRICS_PORT}],
        }
        return self._object("v1", "Service", "master", spec=spec)

    def _master(self) -> Manifest:
        probe = {"httpGet": {"path": "/healthz", "port": _METRICS_PORT}, "timeoutSeconds": 10}
        flags = ["--listen", f"0.0.0.0:{_PORT}", "--metrics", f"0.0.0.0:{_METRICS_PORT}"]
        container = {
            "args": self._arguments("master", flags, ["cluster.device=cpu"]),
            "ports": [{"name": "grpc", "containerPort": _PORT}, {"name": "metrics", "containerPort": _METRICS_PORT}],
            "resources": {"requests": {"cpu": str(self._job.cluster.threads)}},
            # Loading a large model may take an hour.
            "startupProbe": probe | {"periodSeconds": 5, "failureThreshold": 720},
            "readinessProbe": probe | {"periodSeconds": 10},
            "livenessProbe": probe | {"periodSeconds": 30, "failureThreshold": 10},
        }
        pod = self._pod("master", container, lasting=True)
        pod["metadata"]["annotations"] = {"prometheus.io/scrape": "true", "prometheus.io/port": str(_METRICS_PORT)}
        spec = {"backoffLimit": _CRASHES, "podFailurePolicy": _failure_policy("FailJob"), "template": pod}
        return self._object("batch/v1", "Job", "master", spec=spec)

    def _workers(self) -> Manifest:
        cluster = self._job.cluster
        gpus = self._options.gpus
        resources = {"requests": {"cpu": str(cluster.cores_per_worker(gpus))}}
        if gpus:
            resources["limits"] = {"nvidia.com/gpu": str(gpus)}
        spec: Manifest = {
            "completionMode": "Indexed",
            "completions": cluster.workers,
            "parallelism": cluster.workers,
            "backoffLimitPerIndex": _CRASHES,
            "podFailurePolicy": _failure_policy("FailIndex"),
        }
        flags = ["--master", f"{self._name}-master:{_PORT}", "--until-finished"]
        if by_worker(self._job):
            flags += ["--index", "$(JOB_COMPLETION_INDEX)"]
        else:
            # Once one replica has seen the run finish, those that have yet to start are not needed.
            spec["successPolicy"] = {"rules": [{"succeededCount": 1}]}
        # An image whose torch has no CUDA must be refused, and not train on the CPU beside an idle GPU.
        on_gpus = ["cluster.device=cuda"] if gpus and cluster.device == "auto" else []
        container = {"args": self._arguments("worker", flags, on_gpus), "resources": resources}
        spec["template"] = self._pod("worker", container, lasting=self._keeps_files)
        return self._object("batch/v1", "Job", "worker", spec=spec)

    def _arguments(self, command: str, flags: list[str], overrides: list[str]) -> list[str]:
        # Kubernetes would expand $(NAME) in the user's text.
        escaped = [override.replace("$", "$$") for override in (*self._overrides, *overrides)]
        return [command, f"{_JOB}/{JOB_FILE}", *flags, *escaped]

    def _pod(self, role: str, container: Manifest, lasting: bool) -> Manifest:
        """`lasting` says that the pod's files are in a claim, and so outlast it."""
        items = [{"key": key, "path": path} for path, key in self._keys.items()]
        claim = {"persistentVolumeClaim": {"claimName": f"{self._name}-{role}"}}
        volumes = [
            {"name": "job", "configMap": {"name": self._files["metadata"]["name"], "items": items}},
            {"name": "runs", **(claim if lasting else {"emptyDir": {}})},
            # Loader processes pass their batches through /dev/shm.
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ]
        mounts: list[Manifest] = [
            {"name": "job", "mountPath": _JOB, "readOnly": True},
            {"name": "runs", "mountPath": _RUNS},
            {"name": "shm", "mountPath": "/dev/shm"},
        ]
        if self._options.data:
            volumes.append(
                {"name": "data", "persistentVolumeClaim": {"claimName": self._options.data, "readOnly": True}}
            )
            mounts.append({"name": "data", "mountPath": _DATA, "readOnly": True})
        token = {"secretKeyRef": {"name": self._token["metadata"]["name"], "key": "token"}}
        container = {
            "name": role,
            "image": self._options.image,
            "command": ["fedloom"],
            **container,
            "env": [
                {"name": TOKEN_VARIABLE, "valueFrom": token},
                {"name": "FEDLOOM_STATE", "value": f"{_RUNS}/.state"},
            ],
            "volumeMounts": mounts,
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {
            # The Job starts a new pod instead, by a policy that can tell a stop from a crash and from a bad job.
            "restartPolicy": "Never",
            # Time to write a checkpoint.
            "terminationGracePeriodSeconds": 120,
            "automountServiceAccountToken": False,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "fsGroup": _USER,
                # Or each start would open the secrets in the volume to the group.
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [container],
            "volumes": volumes,
        }
        return {"metadata": {"labels": self._labels(role)}, "spec": spec}


def _key_of(path: str) -> str:
    """A file's key in the ConfigMap, where not every name is allowed."""
    return path if re.fullmatch(r"\w[\w.-]{0,200}", path, re.ASCII) else f"{_digest(path)}.py"


def _failure_policy(on_bad_input: str) -> Manifest:
    return {
        "rules": [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [StoppedError.exit_code]}},
            {"action": on_bad_input, "onExitCodes": {"operator": "In", "values": [InputError.exit_code]}},
        ]
    }


class _ManifestDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Files appear as they are written. Kubernetes would read a bare 1e3 as a number, and y as true."""
        may_be_bare = re.match(r"[A-Za-z/].|--", text)
        if "\n" in text:
            style = "|"
        elif may_be_bare:
            style = None
        else:
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_ManifestDumper.add_representer(str, _ManifestDumper.represent_text)
