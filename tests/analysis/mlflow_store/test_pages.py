from mlflow.entities import ViewType

from analysis.mlflow_store.schema import iter_search_results


def test_paginated_search_returns_every_page(store):
    for name in "abc":
        store.add_sweep(name)
    # One result a page.
    experiments = iter_search_results(store.client.search_experiments, ViewType.ALL, 1)
    assert sorted(experiment.name for experiment in experiments) == ["Default", "a", "b", "c"]
