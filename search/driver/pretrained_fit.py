"""Checks that pretrained weights load into the models that use them, before any trial starts."""

import contextlib
from functools import partial

import torch

from search.backend.base import Backend
from search.backend.in_process import InProcessBackend
from search.errors import UsageError
from search.events import Listener, iter_with_progress
from search.scheduler.plan import Plan
from search.sweep.trial import Configuration
from spaces.errors import SpaceError
from trainables.contract import Context, Data
from trainables.data.cases import make_private_views
from trainables.data.dataset import Dataset
from trainables.runtime.capabilities import get_capabilities
from trainables.runtime.pretrained import (
    PretrainedSources,
    list_pretrained_parameters,
    load_pretrained_weights,
)
from trainables.runtime.runner import create_model


def require_compatible_weights(
    plan: Plan,
    dataset: Dataset | None,
    sources: PretrainedSources,
    backend: Backend,
    emit: Listener,
) -> None:
    """Raise UsageError if a model of `plan` cannot load its weights from `sources`.

    An example is weights of another width. A class trainable is only constructed, in this process
    and on the CPU. A function trainable builds its model as it runs, so it trains for one epoch on
    a sample of `dataset`, on a worker of `backend`.
    """
    configurations = _list_pretrained_configurations(plan) if sources else []
    if not configurations:
        return
    if not get_capabilities(plan.trainable).builds_model_in_first_epoch:
        backend = InProcessBackend()
    train, val = dataset.sample() if dataset else (None, None)
    first_fold = {path: folds[:1] for path, folds in sources.items()}
    with backend.open_workers(plan.plugin, 1, dataset.files if dataset else {}) as workers:
        errors = workers.map(
            partial(_find_loading_error, plan, first_fold, train, val), configurations
        )
        errors = iter_with_progress(
            "Trying the pretrained weights", errors, len(configurations), emit
        )
        error = next(filter(None, errors), None)
    if error:
        raise UsageError(f"{plan.space_file.label}: {error}")


def _list_pretrained_configurations(plan: Plan) -> list[Configuration]:
    """Return one configuration for each model shape that starts from pretrained weights."""
    names = list_pretrained_parameters(plan.trainable.Config)
    candidates = [*plan.listed, *plan.examples]
    if plan.space.sampler != "grid":  # then `plan.examples` vary only one parameter at a time
        for name in plan.space.searched.keys() & names:
            paths = sorted({c.params[name] for c in plan.examples if c.params.get(name)})
            candidates += [
                configuration
                for path in paths
                for configuration in _override_params(plan, candidates, {name: path})
            ]
    if screen_params := plan.space.active_screen.params:
        candidates += _override_params(plan, candidates, screen_params)
    configurations_by_structure = {
        configuration.structure_key: configuration
        for configuration in candidates
        if any(configuration.params.get(name) for name in names)
    }
    return list(configurations_by_structure.values())


def _override_params(
    plan: Plan, configurations: list[Configuration], values: dict[str, object]
) -> list[Configuration]:
    """Return `configurations` with `values` applied, omitting those that the trainable rejects."""
    overridden = []
    for configuration in configurations:
        with contextlib.suppress(SpaceError):
            overridden.append(
                plan.build_configuration(configuration.variant, configuration.given | values)
            )
    return overridden


def _find_loading_error(
    plan: Plan,
    sources: PretrainedSources,
    train: Data | None,
    val: Data | None,
    device: torch.device,
    configuration: Configuration,
) -> str | None:
    """Return an error message if the model fails with its pretrained weights but not without."""

    def try_building_model(values: dict[str, object]) -> str | None:
        """Build the model with `values` overriding its parameters. Return the error, or None."""
        train_view, val_view = make_private_views(train, val)
        try:
            config = plan.build_config(configuration.given | values)
            weights = load_pretrained_weights(config, sources, fold=0)
            context = Context(
                train_view, device, plan.space.epochs, 0, val_view, pretrained=weights
            )
            model = create_model(plan.trainable, config, context)
            if get_capabilities(plan.trainable).builds_model_in_first_epoch:
                model.train_epoch(1)
        except Exception as error:
            return str(error) or repr(error)
        return None

    error = try_building_model({})
    from_scratch = dict.fromkeys(list_pretrained_parameters(plan.trainable.Config))
    if error is None or try_building_model(from_scratch):
        return None  # the trials will report any error that the weights do not cause
    model = f"{plan.plugin.name} {configuration.format_label(plan.space.label_parameters)}".strip()
    return f"the pretrained weights do not fit {model}: {error}"
