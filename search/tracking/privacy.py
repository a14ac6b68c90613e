"""Decides what a sweep sends to a remote MLflow store without --share-patient-data.

- Artifacts: only the tables of a bundled method, whose columns are ours.
- Metrics: none whose name contains a patient id or a scan name. A sweep without `[data]` knows no
  ids, so it sends only the metrics on an allow-list.
- Any other text: each id, scan name and path among the parameters is replaced by a pseudonym.
"""

import hmac
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from analysis.mlflow_store.location import get_database_file
from search.sweep.directory import IDENTIFIERS
from search.sweep.manifest import Manifest
from trainables.files import read_json

_METRIC_WORDS = frozenset(
    """
    acc accuracy adv ap assd auc auprc auroc average avg balanced batch bce best brier ce class
    coefficient contrastive cost count cross dice discriminator distance dsc ece elbo ema entropy
    epoch err error eval f1 focal generator gpu grad gradient hausdorff hd hd95 iou jaccard kappa kl
    kld l1 l2 latency learning log loss lr macro mae map max mcc mean median memory metric micro min
    miou mse nll norm nsd parameters params perplexity ppv precision psnr r2 rate recall recon
    reconstruction reg rmse roc score seconds seg sensitivity size specificity ssim std step surface
    test time top1 top5 total train training val valid validation value weight weighted
    """.split()  # noqa: SIM905
)
_PATH = re.compile(r"(?:[/~]|\.\.?/|[A-Za-z]:\\|.*/.*/).*\w|.*\w\.[a-z][a-z\d]{1,3}$")
_DECIMAL = re.compile(r"(?<![\d.])\d+\.\d+(?:e[-+]?\d+)?(?!\.?\d)")
# An id such as 7 or x is indistinguishable from the value or the name of a parameter.
_AMBIGUOUS_ID = re.compile(r"[1-9]\d{0,2}|.")
_MIN_SUBSTRING_LENGTH = 6  # a shorter id matches only as whole words


class PrivacyFilter:
    """Removes a sweep's patient data from what is sent to `uri`, unless that may receive it."""

    def __init__(self, uri: str, directory: Path, manifest: Manifest) -> None:
        self.is_active = not (get_database_file(uri) or manifest.share_patient_data)
        self.is_bundled = manifest.space.trainable.startswith("trainables.") and not manifest.code
        self._has_data = manifest.space.data is not None
        stored: Any = {"key": "", "names": []}
        if self.is_active:
            stored = read_json(directory / IDENTIFIERS)
        self._key = stored["key"].encode()
        ids = set(map(_normalize_text, stored["names"])) - {""}
        self._text_matcher = _IdMatcher(name for name in ids if not _AMBIGUOUS_ID.fullmatch(name))
        # A model may shorten patient007 to 007 in the name of a metric.
        numbers = {number for name in stored["names"] for number in re.findall(r"\d{3,}", name)}
        self._metric_matcher = _IdMatcher(ids | numbers)
        self._path_pattern = _compile_path_pattern(manifest)
        reporting = manifest.reporting
        self._declared = {*manifest.objective, *reporting.pooling, *reporting.references.values()}
        # Both are called for every metric of every epoch.
        self.allows_metric = cache(self._is_metric_allowed)
        self.redact_text = cache(self._redact_text)

    @classmethod
    def from_manifest(cls, uri: str, manifest: Manifest) -> "PrivacyFilter":
        """Create the filter of a sweep that this process has launched."""
        assert manifest.location
        return cls(uri, Path(manifest.location.path), manifest)

    def redact_value(self, value: Any) -> Any:
        """Return a JSON value with `redact_text` applied to its strings, keys included."""
        if isinstance(value, dict):
            return {self.redact_value(key): self.redact_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact_value(item) for item in value]
        return self.redact_text(value) if isinstance(value, str) else value

    def _is_metric_allowed(self, name: str) -> bool:
        if not self.is_active or self.is_bundled or name in self._declared:
            return True
        if _METRIC_WORDS.issuperset(re.findall(r"[^\W_]+", name.lower())):
            return True
        return self._has_data and not any(self._metric_matcher.find_spans(name))

    def _redact_text(self, text: str) -> str:
        if not self.is_active:
            return text
        spans = [match.span() for match in self._path_pattern.finditer(text)]
        spans += self._text_matcher.find_spans(text)
        parts, offset = [], 0
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= offset:
                parts += [text[offset:start], self._make_pseudonym(text[start:end])]
            offset = max(offset, end)
        return "".join([*parts, text[offset:]])

    def _make_pseudonym(self, text: str) -> str:
        digest = hmac.digest(self._key, text.replace("\\", "").encode(errors="replace"), "sha256")
        return f"redacted-{digest[:4].hex()}"


class _IdMatcher:
    """Finds normalized ids in a text, ignoring letter case and separators."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._ids = set(ids)
        self._lengths = sorted(set(map(len, self._ids)))

    def find_spans(self, text: str) -> Iterator[tuple[int, int]]:
        offsets = [offset for offset, character in enumerate(text) if character.isalnum()]
        normalized = _normalize_text(text)
        decimals = [match.span() for match in _DECIMAL.finditer(text)]
        for index, start in enumerate(offsets):
            for length in self._lengths:
                candidate = normalized[index : index + length]
                if len(candidate) < length or candidate not in self._ids:
                    continue
                end = offsets[index + length - 1] + 1
                if any(low <= start and end <= high for low, high in decimals):
                    continue  # such as the id 001 in lr=0.001
                is_whole = _is_word_boundary(text, start) and _is_word_boundary(text, end)
                if is_whole or (length >= _MIN_SUBSTRING_LENGTH and not candidate.isdigit()):
                    yield start, end


def _normalize_text(text: str) -> str:
    return "".join(character.lower()[0] for character in text if character.isalnum())


def _is_word_boundary(text: str, offset: int) -> bool:
    """Return whether a word ends at `offset`: at a separator, a number or a camelCase capital."""
    if offset in (0, len(text)):
        return True
    before, after = text[offset - 1], text[offset]
    return (
        not (before.isalnum() and after.isalnum())
        or before.isdigit() != after.isdigit()
        or (before.islower() and after.isupper())
    )


def _compile_path_pattern(manifest: Manifest) -> re.Pattern[str]:
    """Match the paths among a sweep's parameters, also with Markdown's backslash escapes."""
    space = manifest.space.model_dump(include={"params", "variants", "baseline", "screen"})
    paths = set(filter(_PATH.match, _iter_strings([space, manifest.defaults])))
    patterns = [
        "".join(rf"\\?{re.escape(character)}" for character in path)
        for path in sorted(paths, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns) or "(?!)")


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)
