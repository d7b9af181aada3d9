"""Choosing the pages for a folder, and serving them on loopback."""

import logging
import secrets
import socket
from pathlib import Path
from typing import Any

from flask import Flask
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from fedloom.errors import FedloomError, InputError
from fedloom.federation.desk import Desk, is_site
from fedloom.federation.user import UserFolder
from fedloom.launch.ui import officer, researcher, runs
from fedloom.launch.ui.guard import guard
from fedloom.launch.ui.render import render

_HOST = "127.0.0.1"


def make_app(folder: Path, token: str) -> Flask:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name a folder of runs, a user's folder or a site's.")
    app = Flask("fedloom.launch.ui")
    guard(app, token)
    if is_site(folder):
        app.config["FRAME"] = officer.add_pages(app, Desk(folder))
    elif UserFolder.is_one(folder):
        app.config["FRAME"] = researcher.add_pages(app, UserFolder(folder))
    else:
        app.config["FRAME"] = runs.add_pages(app, folder.resolve())

    @app.errorhandler(FedloomError)
    def explain(error: FedloomError) -> tuple[str, int]:
        return render("trouble.html", reason=str(error)), 400 if isinstance(error, InputError) else 503

    @app.errorhandler(HTTPException)
    def explain_request(error: Any) -> tuple[str, int]:
        return render("trouble.html", reason=error.description), error.code

    return app


def serve(folder: Path, port: int) -> None:
    token = secrets.token_urlsafe(32)
    app = make_app(folder, token)
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise InputError(f"cannot listen on port {port} ({error.strerror}). Choose another with --port.") from None
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever a request waits for a thread
    server = create_server(app, sockets=[listener], max_request_body_size=app.config["MAX_CONTENT_LENGTH"])
    print(f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}", flush=True)
    server.run()
