"""Two sites on NVFlare's simulator: a process each, over plain TCP, with short polls."""

import json
import os
import shutil
import sys
from pathlib import Path

import protocol

SITES = 2
POLL_SECONDS = 0.005


def main() -> None:
    options = protocol.arguments()
    controller = {
        "parameters": options.parameters,
        "out": str(options.out),
        "num_clients": SITES,
        "num_rounds": options.rounds,
        "task_check_period": POLL_SECONDS,
    }
    trainer = {"path": "nvflare_parts.Trainer", "args": {"parameters": options.parameters}}
    files = {
        "meta.json": {"name": "speed", "deploy_map": {"app": ["@ALL"]}, "min_clients": SITES},
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "server": {"task_request_interval": POLL_SECONDS},
            "workflows": [{"id": "fedavg", "path": "nvflare_parts.TimedFedAvg", "args": controller}],
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "default_task_fetch_interval": POLL_SECONDS,
            "executors": [{"tasks": ["train"], "executor": trainer}],
        },
    }
    job = options.out / "job"
    for name, content in files.items():
        (job / name).parent.mkdir(parents=True, exist_ok=True)
        (job / name).write_text(json.dumps(content))
    (job / "app/custom").mkdir()
    shutil.copy(Path(__file__).with_name("nvflare_parts.py"), job / "app/custom")
    sites = ["-n", str(SITES), "-t", str(SITES)]
    simulator = ["-m", "nvflare.private.fed.app.simulator.simulator", job, "-w", options.out / "workspace", *sites]
    os.execv(sys.executable, [sys.executable, *simulator, "-l", "ERROR"])


if __name__ == "__main__":
    main()
