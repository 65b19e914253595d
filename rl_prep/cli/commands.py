"""Making a command from a function and the options dataclass that it shares with the library."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from itertools import groupby
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from rl_prep.cli.terminal import err, reporting, say
from rl_prep.core.errors import RlPrepError
from rl_prep.core.options import Options, Rule, flag_of


def _parameter(name: str, default: Any, rule: Rule) -> inspect.Parameter:
    flag = flag_of(name)
    kind: Any = Literal[rule.choices] if rule.choices else list[str] if rule.kind is list else rule.kind
    help = f"{rule.help} Repeatable." if rule.kind is list else rule.help
    metavar = rule.metavar or ("NAME" if rule.kind is list else None)
    default = None if rule.kind is list else default
    option = typer.Option(f"{flag}/--no-{flag[2:]}" if default is True else flag, help=help, metavar=metavar)
    annotation: Any = Annotated[kind | None if default is None else kind, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _option_parameters(options: type[Options]) -> list[inspect.Parameter]:
    """The class's own options first, then those that it inherits."""
    specs = sorted(fields(options), key=lambda spec: spec.name not in inspect.get_annotations(options))
    return [_parameter(spec.name, spec.default, spec.metadata["rule"]) for spec in specs if "rule" in spec.metadata]


class InGroups(TyperGroup):
    """Lists the commands under headings, each with its whole summary."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, commands in groupby(self.commands.items(), lambda item: getattr(item[1], "rich_help_panel", "")):
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(max(map(len, self.commands))), own.help) for name, own in commands])


def add_command(
    app: typer.Typer,
    heading: str,
    name: str,
    function: Callable[..., None],
    example: str,
    *options: type[Options],
    help: str | None = None,
) -> None:
    """`function` gets those of the dataclasses' options that were typed. Errors for users have no traceback."""
    shared = [parameter for kind in options for parameter in _option_parameters(kind)]

    def command(typed: typer.Context, **values: Any) -> None:
        for parameter in shared:
            if (source := typed.get_parameter_source(parameter.name)) and source.name == "DEFAULT":
                del values[parameter.name]
        try:
            with reporting():
                function(**values)
        except BrokenPipeError:
            raise
        except (RlPrepError, OSError) as error:
            first, *rest = error.args if isinstance(error, RlPrepError) else [str(error)]
            say(first, "Error: ", "bold red", err)
            for line in rest:
                say(line, console=err)
            raise typer.Exit(1) from None
        except MemoryError as error:
            problem = str(error) or "An allocation failed"
            say(f"Out of memory. {problem}. Ask for less at once.", "Error: ", "bold red", err)
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            say("Interrupted. The same command goes on from the files that were finished.", console=err)
            raise typer.Exit(130) from None

    declared = inspect.signature(function).parameters.values()
    own = [one.replace(kind=one.KEYWORD_ONLY) for one in declared if one.kind != one.VAR_KEYWORD]
    context = inspect.Parameter("typed", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [context, *own[:2], *shared, *own[2:]]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    epilog = f"\b\nExample:\n  rl-prep {name} {example}"
    app.command(name, help=help or function.__doc__, epilog=epilog, no_args_is_help=True, rich_help_panel=heading)(
        command
    )
