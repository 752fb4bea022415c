"""`gapless.toml`: what it can say (model), how it is read (reading) and what it must not say (checks)."""

from gapless.config.model import Config, Jwt, PositionFeed, Table, WatermarkFeed
from gapless.config.reading import read_config

__all__ = ["Config", "Jwt", "PositionFeed", "Table", "WatermarkFeed", "read_config"]
