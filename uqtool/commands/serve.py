"""`serve`: answer HTTP requests as `predict` would, until it is told to stop."""

import importlib.util
import os
import signal
import socket
import sys
from typing import Any

from uqtool.decisions.policy import unmet_target
from uqtool.errors import InputError
from uqtool.messages import warn
from uqtool.options.commands import ServeOptions
from uqtool.predictor.loaders import checked_module
from uqtool.predictor.stored import open_model

SHORTEST_TOKEN = 16
BACKLOG = 2048  # connections


def serve(options: ServeOptions) -> dict[str, Any]:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        raise InputError(
            "serve needs the serve extra: pip install starlette 'uvicorn[standard]' "
            "prometheus-client."
        )
    import uvicorn

    from uqtool.server.app import TOKEN_VARIABLE, Service, is_loopback
    from uqtool.server.worker import Worker

    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    if (token or not is_loopback(options.host)) and len(token or "") < SHORTEST_TOKEN:
        raise InputError(
            f"On --host {options.host}, set {TOKEN_VARIABLE} to a secret of {SHORTEST_TOKEN} "
            "characters or more, such as `openssl rand -hex 24` prints. Clients send it as a "
            "bearer token."
        )
    with _bound(options.host, options.port) as listener:
        manifest, predictor = open_model(options)
        checked_module(manifest, None)
        if unmet := unmet_target(predictor.thresholds(manifest.fit_rows)):
            warn(unmet)
        predictor.modules()  # loads the backbone, which the first request must not wait for
        app = Service(Worker(manifest, predictor), options, token).app()
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="error", access_log=False, lifespan="off", ws="none")
        )
        # Uvicorn finishes what it took, and then passes the signal on to this.
        for each in (signal.SIGTERM, signal.SIGINT):
            signal.signal(each, lambda *_: setattr(server, "should_exit", True))
        listener.listen(BACKLOG)
        host = f"[{options.host}]" if ":" in options.host else options.host
        address = f"http://{host}:{listener.getsockname()[1]}"
        print(f"Serving on {address}. POST /predict takes its rows.", file=sys.stderr, flush=True)
        server.run([listener])
    return {"stopped": address}


def _bound(host: str, port: int) -> socket.socket:
    """A port that is taken is reported before the model loads."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from error
    return listener
