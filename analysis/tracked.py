"""Reading sweeps back from MLflow."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from analysis.mlflow_store import schema
from analysis.mlflow_store.database import find_schema_error, is_uninitialized
from analysis.mlflow_store.location import (
    get_database_file,
    make_sqlite_uri,
    resolve_artifact_directory,
)
from analysis.mlflow_store.offline import OFFLINE_ENVIRONMENT
from analysis.mlflow_store.schema import iter_search_results
from analysis.results import BEST_EPOCH, About, Results, build_trials_frame


def load(*names: str, tracking_uri: str | None = None) -> list[Results]:
    """Return the sweeps whose name or space is among `names`, or all sweeps, oldest first.

    The store defaults to MLFLOW_TRACKING_URI, else to the nearest mlflow.db in or above the
    working directory.
    """
    uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or _find_nearest_store()
    database = _require_database(uri)
    # The URI of a database server may hold a password.
    if error := find_schema_error(uri, uri if database else "DATABASE_URI", "tracking_uri"):
        raise ValueError(error)
    os.environ |= OFFLINE_ENVIRONMENT
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiment_names, sweeps = [], []
    for experiment in sorted(
        iter_search_results(client.search_experiments), key=lambda e: e.creation_time
    ):
        if schema.ABOUT_TAG not in experiment.tags:
            continue
        about = About(**json.loads(experiment.tags[schema.ABOUT_TAG]))
        experiment_names.append(experiment.name)
        if not names or about.space in names or _get_sweep_name(experiment) in names:
            sweeps.append(_read_sweep(client, database, experiment, about))
    if not sweeps:
        qualifier = f" of {' or '.join(names)}" if names else ""
        raise LookupError(
            f"This MLflow store has no sweep{qualifier}. It has: {experiment_names or 'none'}."
        )
    return sweeps


def _find_nearest_store() -> str:
    for directory in (Path.cwd(), *Path.cwd().parents):
        if (directory / "mlflow.db").is_file():
            return make_sqlite_uri(directory / "mlflow.db")
    raise LookupError(f"There is no mlflow.db in or above {Path.cwd()}. Pass tracking_uri.")


def _require_database(uri: str) -> Path | None:
    """Return the store's SQLite file, if it has one. MLflow would create a file that is missing."""
    database = get_database_file(uri.partition("?")[0])
    if database is None:
        return None
    if not database.is_file() or is_uninitialized(database):
        raise LookupError(f"There is no MLflow store at {database}. Pass another tracking_uri.")
    return database.resolve()


def _get_sweep_name(experiment: Any) -> str:
    return experiment.name.removesuffix(" (synthetic)")


def _read_sweep(client: Any, database: Path | None, experiment: Any, about: About) -> Results:
    runs = _fetch_runs_by_trial(client, experiment)
    # A truncated key cannot be decoded, but `about` has the full names that the analysis needs.
    required_names = [*about.objective, *about.searched, *about.references.values()]
    full_names = {schema.encode_name(name): name for name in required_names}
    keys = {key for run in runs.values() for key in (*run.data.params, *run.data.metrics)}
    names_by_key = {key: full_names.get(key, schema.decode_name(key)) for key in keys}
    keys_by_name = {name: key for key, name in names_by_key.items()}

    def read_curve(trial: int, metric: str) -> dict[int, float]:
        if metric not in keys_by_name:
            return {}
        points = client.get_metric_history(runs[trial].info.run_id, keys_by_name[metric])
        return {point.step: schema.decode_metric(point.value) for point in points}

    def read_file(trial: int, path: str) -> bytes | None:
        return _read_artifact(client, database, runs[trial], path)

    rows = [
        (
            {"sweep": experiment.name, **_parse_trial_tags(run.data.tags)},
            {names_by_key[key]: schema.decode_param(text) for key, text in run.data.params.items()},
            _select_scored_metrics(
                {names_by_key[k]: schema.decode_metric(v) for k, v in run.data.metrics.items()}
            ),
        )
        for run in runs.values()
    ]
    pooled = {n: json.loads(run.data.tags.get(schema.POOLED_TAG, "{}")) for n, run in runs.items()}
    return Results(experiment.name, about, build_trials_frame(rows), read_curve, read_file, pooled)


def _select_scored_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Return the metrics of a run's best epoch if it has them, else those of its last epoch."""
    prefix = schema.BEST_PREFIX
    best = {n.removeprefix(prefix): value for n, value in metrics.items() if n.startswith(prefix)}
    return best if BEST_EPOCH in best else metrics


def _fetch_runs_by_trial(client: Any, experiment: Any) -> dict[int, Any]:
    runs = {}
    for run in iter_search_results(client.search_runs, [experiment.experiment_id]):
        if "state" not in run.data.tags:  # the run was not written by medsweep, or not yet
            continue
        trial = int(run.data.tags["trial"])
        if trial in runs:
            raise ValueError(
                f"The MLflow experiment {experiment.name} has two runs of trial {trial}, because "
                "two copies of one sweep directory wrote to it. Delete the experiment in MLflow "
                "and resume each copy, which writes its runs again. Other sweeps still load by "
                "name."
            )
        runs[trial] = run
    return runs


def _parse_trial_tags(tags: dict[str, str]) -> dict[str, Any]:
    """Return the values of `analysis.columns.COLUMNS`, except `sweep`, from a run's `tags`."""
    return {
        "trial": int(tags["trial"]),
        "configuration": tags[schema.CONFIGURATION_TAG],
        "label": tags["label"],
        "variant": tags["variant"],
        "fold": int(tags.get("fold", 0)),  # release 0.2.0 had no folds
        "seed": int(tags["seed"]),
        "state": tags["state"],
        "baseline": tags["baseline"] == "true",
        "epochs": int(tags["epochs"]),
    }


def _read_artifact(client: Any, database: Path | None, run: Any, path: str) -> bytes | None:
    """Return the content of the artifact `path` of `run`, or None if it does not exist.

    MLflow records absolute locations, which are wrong once the project directory has been moved or
    copied. The artifact directory next to `database` therefore takes precedence.
    """
    directory = resolve_artifact_directory(database, run.info.artifact_uri) if database else None
    if directory and directory.is_dir():
        file = directory / path
        return file.read_bytes() if file.is_file() else None
    artifacts = client.list_artifacts(run.info.run_id, path.rpartition("/")[0] or None)
    if path not in [artifact.path for artifact in artifacts]:
        return None
    with tempfile.TemporaryDirectory() as temporary_directory:
        return Path(
            client.download_artifacts(run.info.run_id, path, temporary_directory)
        ).read_bytes()
