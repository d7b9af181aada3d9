"""Runs in an MLflow store, local or on a server."""

import json
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fedloom.errors import InputError, require
from fedloom.report.trackers.bookmark import Bookmark
from fedloom.system.files import cache_folder
from fedloom.system.locks import locked
from fedloom.tracker import Tracker

_MAX_KEY = 250
_MAX_VALUE = 6000
#: Every round has it, so its steps are the rounds that the store holds.
_IN_EVERY_ROUND = "seconds"


def _key(name: str) -> str:
    """MLflow refuses a whole batch for one name that has other signs, or that a path would shorten."""
    parts = re.sub(r"[^/\w.\- :]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:_MAX_KEY].rstrip("/")


class MLflow(Tracker):
    """Without `uri`, the store is MLflow's own choice: MLFLOW_TRACKING_URI, or mlflow.db in the current folder."""

    def __init__(self, experiment: str = "fedloom", uri: str | None = None) -> None:
        if uri and urlsplit(uri).password:
            raise InputError("the uri of mlflow holds a password, which reports would show. Use MLFLOW_TRACKING_URI.")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._library = require("mlflow", "mlflow")
        self._experiment = experiment
        self._uri = uri

    def start(self, folder: Path, settings: Mapping[str, Any], history: Mapping[int, Mapping[str, float]]) -> None:
        bookmark = Bookmark(folder / "mlflow" / "run.json", bool(history))
        cache_folder().mkdir(parents=True, exist_ok=True)
        with locked(cache_folder() / "mlflow.lock"):  # a sweep's points would each make the database's tables
            client = self._client = self._library.MlflowClient(self._uri)
            found = client.get_experiment_by_name(self._experiment)
            experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        earlier = client.search_runs([experiment], f"tags.fedloom_key = '{bookmark.key}'")
        run = earlier[0] if earlier else client.create_run(experiment, None, {"fedloom_key": bookmark.key}, folder.name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        self._sent = {metric.step for metric in client.get_metric_history(self._id, _IN_EVERY_ROUND)}

        texts = {
            _key(key): (value if isinstance(value, str) else json.dumps(value))[:_MAX_VALUE]
            for key, value in settings.items()
            if value is not None
        }
        # A parameter cannot change, so one that a resume has changed, such as `rounds`, becomes a tag.
        entities = self._library.entities
        known = run.data.params
        changed = [key for key in texts if key in known and (known[key] != texts[key] or key in run.data.tags)]
        client.log_batch(
            self._id,
            params=[entities.Param(key, text) for key, text in texts.items() if key not in known],
            tags=[entities.RunTag(key, texts[key]) for key in changed],
        )
        for round, metrics in history.items():
            self.log(round, metrics)

    def log(self, round: int, metrics: Mapping[str, float]) -> None:
        if round not in self._sent:
            now = int(1000 * time.time())
            metric = self._library.entities.Metric
            self._client.log_batch(self._id, [metric(_key(name), metrics[name], now, round) for name in metrics])

    def close(self) -> None:
        self._client.set_terminated(self._id)
