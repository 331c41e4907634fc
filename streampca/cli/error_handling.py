"""Converting exceptions and signals to a short message and an exit code."""

import os
import re
import signal
import sys
from typing import Any, NoReturn

import click

from streampca.errors import StreamPCAError
from streampca.formatting import escape_unprintable

# An error exits with 1, and an invalid flag with 2.
OUTLIERS_EXIT_CODE = 3


def format_cli_message(message: str) -> str:
    """Rewrite keywords as flags: ``absent="fill"`` becomes ``--absent fill``."""
    message = "\n".join(map(escape_unprintable, message.split("\n")))
    message = message.replace("allow_gaps=True", "--allow-gaps").replace("n_components=", "-k ")
    message = message.replace("overwrite=True", "--overwrite")
    message = re.sub(
        r'\b(absent|missing|precision|solver|preprocess|shrinkage)="([\w,:.]+)"',
        r"--\1 \2",
        message,
    )
    message = message.replace("allow_duplicate_times=True", "--allow-duplicate-times")
    bare_option_pattern = (
        r"\b(variable|weights|columns|exclude|keep|sample_dims|csv_options)=(?=[ .,]|$)"
    )
    return re.sub(bare_option_pattern, lambda match: "--" + match[1].replace("_", "-"), message)


class _OneLineUsageError(click.ClickException):
    exit_code = 2


class CommandGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            _raise_usage_error(error)

    def invoke(self, ctx: click.Context) -> Any:
        # Raising on SIGTERM runs the cleanup of incomplete outputs, as Ctrl-C does.
        previous_handler = signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _raise_usage_error(error)
        except BrokenPipeError:
            raise
        except (StreamPCAError, OSError, MemoryError) as error:
            raise click.ClickException(format_cli_message(str(error) or "Out of memory.")) from None
        except KeyboardInterrupt:
            _exit_immediately("Interrupted.", 128 + signal.SIGINT)
        except SystemExit as system_exit:
            if system_exit.code == 128 + signal.SIGTERM:
                _exit_immediately("Terminated.", 128 + signal.SIGTERM)
            raise
        finally:
            signal.signal(signal.SIGTERM, previous_handler)


def _raise_usage_error(error: click.UsageError) -> NoReturn:
    command = error.ctx.command_path if error.ctx else "streampca"
    raise _OneLineUsageError(f"{error.format_message()} See '{command} --help'.") from None


def _exit_immediately(message: str, exit_code: int) -> NoReturn:
    """Exit without joining the worker threads. Outputs have already been saved or removed."""
    click.echo(message, err=True)
    sys.stdout.flush()
    os._exit(exit_code)
