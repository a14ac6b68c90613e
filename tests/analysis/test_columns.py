from analysis.columns import get_param_column


def test_param_column_prefixes_only_reserved_names():
    names = ["lr", "group", "fold", "seed", "label", "epoch"]
    expected = ["lr", "group", "params.fold", "params.seed", "params.label", "params.epoch"]
    assert list(map(get_param_column, names)) == expected
