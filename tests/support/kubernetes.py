"""A real Kubernetes API server and Job controller on loopback. There is no node, so tests say how pods end."""

import json
import secrets
import shutil
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import pytest

from fedloom.launch.certs import make_certs
from support.processes import free_address, wait_until

_PATHS = {
    "ConfigMap": "api/v1/namespaces/test/configmaps",
    "Job": "apis/batch/v1/namespaces/test/jobs",
    "Namespace": "api/v1/namespaces",
    "PersistentVolumeClaim": "api/v1/namespaces/test/persistentvolumeclaims",
    "Pod": "api/v1/namespaces/test/pods",
    "Secret": "api/v1/namespaces/test/secrets",
    "Service": "api/v1/namespaces/test/services",
    "StatefulSet": "apis/apps/v1/namespaces/test/statefulsets",
}


class Api:
    def __init__(self, address, token, ca):
        self._address, self._token = address, token
        self._opener = build_opener(ProxyHandler({}), HTTPSHandler(context=ssl.create_default_context(cafile=ca)))

    def _call(self, method, path, body=None, kind="application/json"):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        request = Request(f"https://{self._address}/{path}", body and body.encode(), headers, method=method)
        try:
            with self._opener.open(request, timeout=120) as answer:
                assert not answer.headers.get_all("Warning"), answer.headers.get_all("Warning")
                return answer.read()
        except HTTPError as error:
            raise AssertionError(f"{method} {path}: {error.read().decode()}") from None

    def is_ready(self):
        try:
            return self._call("GET", "readyz") == b"ok"
        except (OSError, AssertionError):
            return False

    def create(self, kind, text):
        """The server reads the YAML itself, and refuses a field that it does not know. Gives what it has stored."""
        return json.loads(self._call("POST", f"{_PATHS[kind]}?fieldValidation=Strict", text, "application/yaml"))

    def get(self, kind, name):
        return json.loads(self._call("GET", f"{_PATHS[kind]}/{name}"))

    def waiting_pods(self, job):
        pods = json.loads(self._call("GET", f"{_PATHS['Pod']}?labelSelector=job-name%3D{job}"))["items"]
        return [pod for pod in pods if pod["status"]["phase"] == "Pending"]

    def end_pod(self, pod, code):
        """As its node would report it."""
        [container] = pod["spec"]["containers"]
        state = {"name": container["name"], "state": {"terminated": {"exitCode": code}}}
        status = {"status": {"phase": "Failed" if code else "Succeeded", "containerStatuses": [state]}}
        path = f"{_PATHS['Pod']}/{pod['metadata']['name']}/status"
        self._call("PATCH", path, json.dumps(status), "application/merge-patch+json")


@contextmanager
def _running(folder, program, **flags):
    command = [program, *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())]
    with (folder / f"{program}.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def control_plane(folder):
    """Its namespace `test` takes only pods of the strictest security level."""
    for program in ("etcd", "kube-apiserver", "kube-controller-manager"):
        if not shutil.which(program):
            pytest.skip(f"needs {program} on the path, as from conda-forge's kubernetes-server and etcd")
    make_certs(folder, ["127.0.0.1"])
    ca, cert, key = folder / "ca.pem", folder / "master.pem", folder / "master.key"
    token, address, store = secrets.token_hex(16), free_address(), f"http://{free_address()}"
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    access = {
        "clusters": [{"name": "own", "cluster": {"server": f"https://{address}", "certificate-authority": str(ca)}}],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }
    (folder / "access").write_text(json.dumps(access))
    etcd = {"listen_client_urls": store, "advertise_client_urls": store, "listen_peer_urls": "http://127.0.0.1:0"}
    server = {
        "etcd_servers": store,
        "bind_address": "127.0.0.1",
        "advertise_address": "127.0.0.1",
        "endpoint_reconciler_type": "none",
        "secure_port": address.rpartition(":")[2],
        "tls_cert_file": cert,
        "tls_private_key_file": key,
        "token_auth_file": folder / "tokens",
        "service_account_issuer": "test",
        "service_account_key_file": cert,
        "service_account_signing_key_file": key,
        "service_cluster_ip_range": "10.0.0.0/24",
        "disable_admission_plugins": "ServiceAccount",
    }
    controller = {"kubeconfig": folder / "access", "controllers": "job", "leader_elect": "false", "secure_port": 0}
    api = Api(address, token, ca)
    with ExitStack() as cleanup:
        cleanup.enter_context(_running(folder, "etcd", data_dir=folder / "etcd", unsafe_no_fsync="true", **etcd))
        cleanup.enter_context(_running(folder, "kube-apiserver", **server))
        wait_until(api.is_ready, lambda: f"the API server:\n{(folder / 'kube-apiserver.log').read_text()[-4000:]}")
        cleanup.enter_context(_running(folder, "kube-controller-manager", **controller))
        levels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "test", "labels": levels}}
        api.create("Namespace", json.dumps(namespace))
        yield api
