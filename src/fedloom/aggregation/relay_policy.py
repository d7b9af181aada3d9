"""`cluster.relay`: where it helps that workers pass the model and sums on. `master/relay/` decides who may see what."""

from fedloom.config.job import Job

#: A smaller model takes less time on the master's link than on its way through the workers.
_WORTHWHILE_BYTES = 1 << 20


class RelayPolicy:
    def __init__(self, job: Job, has_time_limit: bool = False) -> None:
        cluster = job.cluster
        #: Whether the job says `true`. In a worker's own job, that lets any other worker add up its deltas.
        self.insists = cluster.relay is True
        is_auto = cluster.relay == "auto"
        #: For a worker's own job: whether it lets the worker open a port for its peers.
        self.opens_port = self.insists or (is_auto and cluster.transport != "grpc")
        # Other transports are chosen for a firewall or for a faster network. Under a time limit, one slow worker must
        # not make others late.
        self._is_default = is_auto and cluster.transport == "gloo" and not has_time_limit

    def invites(self, is_with_master: bool, model_bytes: int) -> bool:
        """Whether the master asks a worker to relay."""
        return self.insists or (self._is_default and not is_with_master and self.passes_on(model_bytes))

    def passes_on(self, model_bytes: int) -> bool:
        return self.insists or model_bytes >= _WORTHWHILE_BYTES

    def adds_up(self, sum_bytes: int, upload_bytes: int) -> bool:
        """A link carries up to two sums, which are not compressed. `upload_bytes` are those of all groups."""
        return self.insists or (sum_bytes >= _WORTHWHILE_BYTES and upload_bytes >= 2 * sum_bytes)
