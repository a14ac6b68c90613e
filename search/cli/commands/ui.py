"""`medsweep ui`: serves the MLflow UI on loopback, without telemetry or outbound requests."""

import os
import secrets
import socket
import sys
from pathlib import Path
from urllib.parse import urlencode

from analysis.mlflow_store.database import is_uninitialized, relocate_artifacts
from analysis.mlflow_store.location import get_database_file
from analysis.mlflow_store.offline import OFFLINE_ENVIRONMENT
from analysis.mlflow_store.schema import encode_name
from search.errors import UsageError
from search.model_logging import TRACKING_VARIABLE
from search.redaction import redact_uri
from search.sweep.directory import read_manifest
from search.terminal.console import print_raw
from search.tracking.ui_server import TOKEN_VARIABLE
from search.tracking.uri import choose_uri, is_tracking_server
from search.tracking.view import VIEW_KEY, VIEW_TAG

_HOST = "127.0.0.1"


def _build_page_fragment(uri: str, directory: Path | None) -> str:
    """Return the URL fragment of the sweep's runs, best first, or else of the experiment list."""
    query = {"workflowType": "machine_learning"}  # MLflow would open on "GenAI"
    if directory:
        os.environ |= OFFLINE_ENVIRONMENT
        from search.tracking.experiment import find_experiment
        from search.tracking.store import open_client

        manifest = read_manifest(directory)
        if experiment := find_experiment(open_client(uri), manifest):
            if VIEW_TAG in experiment.tags:  # MLflow ignores a view if the URL has a sort order
                query["viewStateShareKey"] = VIEW_KEY
            else:  # the store of an earlier release, until the sweep's next launch
                query["orderByKey"] = f"metrics.`{encode_name(manifest.metric)}`"
                query["orderByAsc"] = str(manifest.sign < 0).lower()
            return f"experiments/{experiment.experiment_id}/runs?{urlencode(query)}"
    return f"experiments?{urlencode(query)}"


def _open_listener(port: int) -> socket.socket:
    """Listen on loopback at `port`, or at a free port if that one is unavailable."""
    try:
        return socket.create_server((_HOST, port))
    except OSError:
        return socket.create_server((_HOST, 0))


def serve_ui(directory: Path | None, tracking_uri: str | None, port: int) -> None:
    """Replace this process with the UI server. For a tracking server, only print its address."""
    if not 0 <= port <= 65535:
        raise UsageError(f"--port must be from 0 to 65535, not {port}.")
    uri = choose_uri(tracking_uri, read_manifest(directory).tracking_uri if directory else None)
    if is_tracking_server(uri):
        print_raw(f"These sweeps are on a tracking server. Open {redact_uri(uri)}")
        return
    if database := get_database_file(uri):
        if is_uninitialized(database):
            raise UsageError(
                f"There is no {database}. Name a sweep directory, or resume a sweep to rebuild "
                "the store."
            )
        relocate_artifacts(database)
    page, token = _build_page_fragment(uri, directory), secrets.token_urlsafe(32)
    with _open_listener(port) as listener:
        link = f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}#/{page}"
        print_raw(f"Open {link} in a browser. Ctrl-C stops it.")
        listener.set_inheritable(True)
        # Other users can read a command line, so the token and the URI go in the environment.
        env = os.environ | OFFLINE_ENVIRONMENT | {TRACKING_VARIABLE: uri, TOKEN_VARIABLE: token}
        arguments = ["-P", "-m", "search.tracking.ui_server", str(listener.fileno())]
        os.execve(sys.executable, [sys.executable, *arguments], env)
