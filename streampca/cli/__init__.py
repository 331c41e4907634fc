"""The command line: parse, call the library, print."""

from streampca.cli import export_commands, monitoring_commands, update_command  # noqa: F401
from streampca.cli.commands import main

__all__ = ["main"]
