"""The shared view of a sweep in MLflow: whole run names, best first, and the objectives on top.

MLflow's pages read it from an experiment's tag, and ignore the fields that they do not know.
"""

import json

from analysis.mlflow_store.schema import BEST_PREFIX, encode_name
from search.sweep.manifest import Manifest
from search.tracking.privacy import PrivacyFilter

VIEW_KEY = "medsweep"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"

_RUN_NAME = "attributes.`Run Name`"
_PIXELS_PER_CHARACTER = 7
_MAX_NAME_WIDTH = 700  # pixels
_SECTION = {"uuid": "objective", "name": "Objective", "display": True, "columns": 1}
_CHART = {
    "type": "LINE",
    "metricSectionId": _SECTION["uuid"],
    "lineSmoothness": 0,  # without it, MLflow draws smoothed scores
    "xAxisKey": "step",
    "range": {},
}


def build_shared_view(manifest: Manifest, privacy: PrivacyFilter) -> str:
    """Return the JSON value of `VIEW_TAG` for the sweep of `manifest`."""
    metrics = [encode_name(privacy.redact_text(name)) for name in manifest.objective]
    prefix = BEST_PREFIX if manifest.space.score == "best" else ""
    columns = [f"metrics.`{prefix}{name}`" for name in metrics]
    charts = [_CHART | {"uuid": name, "metricKey": name} for name in metrics]
    view = {
        "orderByKey": columns[0],
        "orderByAsc": manifest.sign < 0,
        "selectedColumns": columns,
        "columnOrder": [_RUN_NAME, *columns],
        "columnWidths": {_RUN_NAME: _estimate_name_width(manifest)},
        # MLflow adds the other metrics' charts below these.
        "compareRunCharts": charts,
        "compareRunSections": [_SECTION],
        "isAccordionReordered": True,
    }
    return json.dumps(view)


def _estimate_name_width(manifest: Manifest) -> int:
    """Estimate the width of the longest run name, in pixels."""
    variant = max((variant.name for variant in manifest.space.variants), key=len, default="")
    values = [f"{name}=0.0001" for name in manifest.space.label_parameters]
    name = " ".join(["baseline:", variant, *values, f"fold=0 seed={manifest.seeds[-1]}"])
    return min(_PIXELS_PER_CHARACTER * len(name), _MAX_NAME_WIDTH)
