"""A trainable with eight parameters, for a space whose trials are read from a table."""

from dataclasses import dataclass

from harness.toy import Toy


class Tabulated(Toy):
    @dataclass(frozen=True)
    class Config:
        x0: float = 0.5
        x1: float = 0.5
        x2: float = 0.5
        x3: float = 0.5
        x4: float = 0.5
        x5: float = 0.5
        x6: float = 0.5
        x7: float = 0.5
