"""The command line."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import logging_progress

_COMMANDS = (
    "selfcheck",
    "derive",
    "render",
    "generate",
    "estimate",
    "merge",
    "train",
    "evaluate",
    "predict",
    "explain",
    "reproduce",
    "machine",
)
_REFUSED = 2
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name may not fit the terminal's encoding
    try:
        with warnings.catch_warnings(), logging_progress():
            warnings.showwarning = _show_warning
            _application()(args=arguments, prog_name="cumulantnet")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise
        return stop.code or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except CumulantNetError as error:
        return _refuse(str(error))
    except MemoryError as error:
        return _refuse(f"out of memory: {error}" if str(error) else "out of memory")
    except OSError as error:
        return _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    return 0


def _application() -> typer.Typer:
    # Without rich markup, brackets in a user's text stay text.
    application = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    application.callback()(_top_level)
    for name in _COMMANDS:
        application.command(name)(getattr(importlib.import_module(f"{__name__}.commands.{name}"), name))
    return application


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"cumulantnet {version('cumulantnet')}")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Derive how cumulants pass through a neural network, and train on statistics in place of samples."""


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    typer.echo(f"Warning: {message}", err=True)


def _refuse(message: str) -> int:
    typer.echo(f"Error: {message}", err=True)
    return _REFUSED
