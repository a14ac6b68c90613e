from dataclasses import dataclass, field
from typing import Annotated

import pytest
from pydantic import Field

from trainables import config
from trainables.errors import SettingError
from trainables.runtime.functions.signature import has_context_parameter, make_config_class


@dataclass
class Settings:
    depth: Annotated[int, Field(gt=0)]
    widths: tuple[int, ...] = (8, 16)
    names: list[int] = field(default_factory=lambda: [1])
    limit: Annotated[int, "a count"] | None = None
    fraction: int | float = 0.5
    derived: int = field(default=3, init=False)


def test_defaults_are_json_values_and_omit_required_and_derived_fields():
    assert config.get_defaults(Settings) == {
        "widths": [8, 16],
        "names": [1],
        "limit": None,
        "fraction": 0.5,
    }


def test_integers_are_recognised_through_annotations_and_none():
    names = ["depth", "widths", "names", "limit", "fraction"]
    assert [name for name in names if config.is_integer_range(Settings, name, 1.0, 9.0)] == [
        "depth",
        "limit",
    ]


def test_hint_names_closest_choice():
    assert config.suggest_name("alpah0", ["tau", "alpha0"]) == " Did you mean alpha0?"
    assert config.suggest_name("zzz", ["tau", "alpha0"]) == ""
    with pytest.raises(
        SettingError, match=r"^dpeth is not a parameter of M\. Did you mean depth\?$"
    ):
        config.build_settings(Settings, {"dpeth": 1}, "M")


def test_unresolved_annotation_does_not_disable_other_validation():
    names = {"__name__": __name__, "dataclass": dataclass}
    exec(
        "@dataclass\nclass Config: kind: Unknown = 'a'; depth: int = 1\n"
        "def train(context: Context, kind: Unknown = 'a', depth: int = 1): pass",
        names,
    )
    assert has_context_parameter(names["train"])
    for cls in (names["Config"], make_config_class(names["train"])):
        assert config.build_settings(cls, {"kind": "b", "depth": 2}, "M").kind == "b"
        with pytest.raises(SettingError, match="depth"):
            config.build_settings(cls, {"depth": "deep"}, "M")
