"""The command line."""

import contextlib
import importlib
import io
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, TextIO, cast

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import logging_progress, signs_of_life
from cumulantnet._base.text import printable_lines
from cumulantnet.cli import outputs

# Each with the kind of file that its --out names.
_COMMANDS = {
    "selfcheck": None,
    "derive": None,
    "render": outputs.DRAWING,
    "generate": outputs.KERNEL,
    "estimate": outputs.STATISTICS,
    "merge": outputs.STATISTICS,
    "train": outputs.MODEL,
    "evaluate": None,
    "predict": outputs.PREDICTIONS,
    "explain": outputs.REPORT,
    "reproduce": outputs.SUMMARY,
    "machine": None,
}
_REFUSED = 2
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name may not fit the terminal's encoding
    try:
        with warnings.catch_warnings(), logging_progress(), signs_of_life():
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
    except RuntimeError as error:
        if not re.search("can't allocate memory|not enough memory|bad_alloc", str(error)):  # torch has no type for it
            raise
        return _refuse("out of memory")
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
    for name, kind in _COMMANDS.items():
        command = getattr(importlib.import_module(f"{__name__}.commands.{name}"), name)
        application.command(name)(outputs.guarded(command, kind) if kind else command)
    return application


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"cumulantnet {version('cumulantnet')}")
        raise typer.Exit


def _top_level(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Derive how cumulants pass through a neural network, and train on statistics in place of samples."""
    if context.invoked_subcommand != "selfcheck":  # which prints colours, and no user's text
        context.with_resource(contextlib.redirect_stdout(cast(TextIO, _PrintableOutput(sys.stdout))))


class _PrintableOutput(io.TextIOBase):
    """Passes text on to a stream, with its control characters spelt out."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable_lines(text))
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        """The stream is not this object's to close."""


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    typer.echo(printable_lines(f"Warning: {message}"), err=True)


def _refuse(message: str) -> int:
    typer.echo(printable_lines(f"Error: {message}"), err=True)
    return _REFUSED
