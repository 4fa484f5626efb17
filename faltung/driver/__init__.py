"""The command line. It parses and prints; a command's module is imported only when the command is used."""

import difflib
import importlib
from typing import Any

import click

from faltung.errors import ArgumentError, DTypeError, FaltungError, SettingError

FAILED, BAD_USAGE = 1, 2
BAD_USAGE_ERRORS = (ArgumentError, DTypeError, SettingError)

OPERATIONS = {
    "conv": (("", "fp16", "bfp16", "int8", "fp64"), "Run, time and verify a convolution, as MIOpenDriver does."),
    "CBAInfer": (("", "fp16", "bfp16"), "The same for a convolution fused with a bias and an activation."),
    "gemm": (("", "fp16", "bfp16"), "The same for a batched matrix product."),
}
BASES = {
    operation + suffix: (operation, suffix) for operation, (suffixes, _) in OPERATIONS.items() for suffix in suffixes
}
_TOOLS = {
    "find": ("find", "Show each solver's time and error on one command, or why it was refused."),
    "replay": ("replay", "Run and verify each distinct command in lists or raw logs."),
    "tune": ("tune", "Search each command's configurations into the database."),
    "db": ("db", "List, export, import or clear the database."),
    "devices": ("listings", "List the OpenCL devices."),
    "solvers": ("listings", "List the solvers."),
    "doctor": ("doctor", "Check the installation, and say which fast paths work."),
}


def unknown_base(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(known)}."
    return f"Faltung has no operation {name!r}. {hint}"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*BASES, *_TOOLS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in BASES:
            from faltung.driver.run import command_for

            return command_for(cmd_name)
        if cmd_name in _TOOLS:
            module, summary = _TOOLS[cmd_name]
            command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), cmd_name)
            command.short_help = summary
            return command
        if not ctx.resilient_parsing:
            ctx.fail(unknown_base(cmd_name, self.list_commands(ctx)))
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Operations (a bare name is fp32)"):
            rows = [(f"{name}[{'|'.join(suffixes[1:])}]", text) for name, (suffixes, text) in OPERATIONS.items()]
            formatter.write_dl(rows)
        with formatter.section("Tools"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _TOOLS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (FaltungError, OSError, MemoryError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(BAD_USAGE if isinstance(error, BAD_USAGE_ERRORS) else FAILED)


@click.group(
    "faltung",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "-?", "--help"], "max_content_width": 120},
    epilog="Exit status: 0 success, 1 a failed run or verification, 2 bad usage or an invalid problem.",
)
@click.version_option(package_name="faltung", message="Faltung (version: %(version)s)")
def main() -> None:
    """Verified convolution kernels for any OpenCL device. For example:

    \b
        faltung convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -t 1
    """
