"""The backend's timeouts, in seconds, which tests can shorten.

Each is multiplied by the environment variable MEDSWEEP_TIMEOUT_SCALE (default 1), which is read at
import and which subprocesses inherit. Limits on work that normally succeeds, such as a node's
health check, are not here: shortening them would save no time and would fail healthy launches.
"""

import os

_SCALE = float(os.environ.get("MEDSWEEP_TIMEOUT_SCALE") or 1)

# The minimum time without a result after which a trial is reported as stalled.
STALL_TIMEOUT_SECONDS = 30 * _SCALE
# How long pending work may have no worker before a warning, or an error if no suitable node exists.
WORKER_TIMEOUT_SECONDS = 45 * _SCALE
# How long Ray's head may be unreachable before the launch stops. Ray itself exits after 60 s.
HEAD_TIMEOUT_SECONDS = 20 * _SCALE
HEAD_POLL_INTERVAL_SECONDS = 2 * _SCALE
