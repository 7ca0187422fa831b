"""A run as a model that others can load and serve."""

from act.exporter.folder import ExportSettings, export

__all__ = ["ExportSettings", "export"]
