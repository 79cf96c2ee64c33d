"""The command line."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TextIO, cast

import typer

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.progress import logging_progress, signs_of_life
from cumulantnet._base.text import printable_lines
from cumulantnet.cli import outputs

# Each with its options that name a file to write, and the kind of that file.
_COMMANDS: dict[str, dict[str, outputs.Kind]] = {
    "selfcheck": {},
    "derive": {},
    "render": {"out": outputs.DRAWING},
    "generate": {"out": outputs.KERNEL},
    "estimate": {"out": outputs.STATISTICS},
    "merge": {"out": outputs.STATISTICS},
    "train": {"out": outputs.MODEL},
    "evaluate": {},
    "predict": {"out": outputs.PREDICTIONS},
    "explain": {"out": outputs.REPORT},
    "ensemble": {"out": outputs.LAYERS, "plot": outputs.PLOT},
    "reproduce": {"out": outputs.SUMMARY},
    "machine": {},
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
    for name, kinds in _COMMANDS.items():
        command = getattr(importlib.import_module(f"{__name__}.commands.{name}"), name)
        application.command(name, help=command.__doc__)(_flattened(command, kinds))
    return application


def _flattened(command: Callable[..., None], kinds: Mapping[str, outputs.Kind]) -> Callable[..., None]:
    """The command as typer sees it: a dataclass of options stands for its fields, and one that writes has --force."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: part.annotation for name, part in own.items() if dataclasses.is_dataclass(part.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    parameters = [
        field for name, part in own.items() for field in (fields[name].values() if name in groups else [part])
    ]
    parameters += [outputs.FORCE] if kinds else []

    def run(force: bool = False, **given: Any) -> None:
        outputs.require_safe(given, kinds, force)
        grouped = {name: group(**{field: given.pop(field) for field in fields[name]}) for name, group in groups.items()}
        command(**given, **grouped)

    vars(run)["__signature__"] = inspect.Signature([part.replace(kind=part.KEYWORD_ONLY) for part in parameters])
    run.__annotations__ = {part.name: part.annotation for part in parameters}
    return run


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
