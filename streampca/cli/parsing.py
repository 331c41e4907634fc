"""The flags of the declared options, and the parsers for their command-line syntax."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import click

from streampca.options import (
    DECLARATIONS,
    Declaration,
    ReadingOptions,
    RunningOptions,
    SolvingOptions,
    get_declarations,
)


class _ParsedType(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, parse: Callable[[str], Any], expected: str) -> None:
        self.name, self._parse, self._expected = name, parse, expected

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError, TypeError:
            self.fail(f"expected {self._expected}.", param, ctx)


def _parse_component_count(text: str) -> int | float | str:
    return text if text == "mle" else int(text) if text.lstrip("-").isdigit() else float(text)


def _parse_slice(text: str) -> slice:
    if ":" not in text:
        raise ValueError
    return slice(*(int(bound) if bound.strip() else None for bound in text.split(":")))


def _parse_columns(text: str) -> slice | list[int | str]:
    from streampca.schema.features import NumericLabel

    def parse_token(token: str) -> list[int | str]:
        if len(token) > 1 and token[0] == token[-1] == '"':
            return [token[1:-1]]
        if re.fullmatch("0|-?[1-9][0-9]*", token):
            return [NumericLabel(token)]
        start, colon, stop = token.partition(":")
        if colon and start.isdigit() and stop.isdigit():
            return [*range(int(start), int(stop))]
        return [token]

    if ":" in text and not text.strip("0123456789:-"):
        return _parse_slice(text)
    tokens = re.findall(r'\s*"[^"]*"\s*(?=,|$)|[^,]+', text) or [text]
    return [column for token in tokens for column in parse_token(token.strip())]


def _parse_part(text: str) -> tuple[int, int]:
    index, part_count = text.split("/")
    return int(index), int(part_count)


def _parse_feature_weights(text: str) -> Any:
    if text.endswith(".npy"):
        import numpy as np

        return np.load(text)
    return text if text == "coslat" else [float(token) for token in text.split(",")]


def _parse_json_object(text: str) -> dict[str, Any]:
    import json

    return {**json.loads(text)}


class _Syntax(NamedTuple):
    """How an option is written on the command line, where its declaration does not imply it."""

    metavar: str | None = None
    type: Any = None
    example: str = ""
    flags: tuple[str, ...] = ()
    is_list: bool = False
    envvar: str | None = None


_LIST = _Syntax(
    "LIST",
    _ParsedType("list", _parse_columns, "names, indices or ranges, such as 0,2,5:9"),
    is_list=True,
)
_WEIGHTS_SYNTAX = "coslat, a .npy file, or comma-separated numbers"
_SYNTAX = {
    "n_components": _Syntax(
        type=_ParsedType(
            "n", _parse_component_count, "a count such as 10, or a fraction such as 0.95"
        ),
        flags=("-k", "--n-components"),
    ),
    "feature_weights": _Syntax(
        type=_ParsedType("weights", _parse_feature_weights, _WEIGHTS_SYNTAX),
        example=f"Pass {_WEIGHTS_SYNTAX}.",
    ),
    "window": _Syntax("ROWS"),
    "half_life": _Syntax("ROWS"),
    "columns": _LIST._replace(example="For example, 0,2,5:9."),
    "exclude": _LIST,
    "part": _Syntax(
        type=_ParsedType("i/n", _parse_part, "I/N, such as 3/100"),
        example="The output is that part's moments.",
    ),
    "weights": _Syntax("NAME"),
    "preprocess": _Syntax("STEPS", click.STRING, is_list=True),
    "sample_dims": _LIST,
    "csv_options": _Syntax(
        type=_ParsedType("json", _parse_json_object, 'a JSON object, such as {"delimiter": ";"}'),
        example='For example, {"delimiter": ";"}.',
    ),
    "rows": _Syntax(
        type=_ParsedType("a:b", _parse_slice, "START:STOP or START:STOP:STEP"),
        example="Pass START:STOP[:STEP].",
    ),
    "memory": _Syntax("SIZE", click.STRING),
    "client": _Syntax("ADDRESS", flags=("--scheduler",)),
    "checkpoint": _Syntax("FILE"),
    "checkpoint_every": _Syntax("SECONDS"),
    "storage_options": _Syntax(
        type=_ParsedType("json", _parse_json_object, 'a JSON object, such as {"anon": true}'),
        envvar="STREAMPCA_STORAGE_OPTIONS",
    ),
    "keep": _LIST,
}


def _format_help(option: Declaration, syntax: _Syntax) -> str:
    default = option.default_text or option.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, float):
        default = f"{default:g}"
    sentences = option.help, syntax.example, "" if default is None else f"Default: {default}."
    return " ".join(filter(None, sentences))


def _create_flag[F: Callable[..., Any]](option: Declaration) -> Callable[[F], F]:
    """An omitted flag gives None, so that a saved value or the library's default applies."""
    syntax, flag = _SYNTAX.get(option.name, _Syntax()), option.name.replace("_", "-")
    types = get_args(option.annotation) or (option.annotation,)
    attributes: dict[str, Any] = {"help": _format_help(option, syntax), "metavar": syntax.metavar}
    if syntax.envvar:
        attributes |= {"envvar": syntax.envvar, "show_envvar": True}
    if bool in types:
        return click.option(f"--{flag}/--no-{flag}", default=None, **attributes)
    if syntax.is_list:
        # A repeated flag extends its list, whereas click would keep only the last value.
        def join_values(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> Any:
            return syntax.type.convert(",".join(texts), param, ctx) if texts else None

        attributes |= {"multiple": True, "callback": join_values}
    elif option.choices:
        attributes["type"] = click.Choice(option.choices)
    else:
        attributes["type"] = syntax.type or (types[0] if types[0] in (int, float) else str)
    return click.option(*(syntax.flags or [f"--{flag}"]), option.name, **attributes)


def add_flags[F: Callable[..., Any]](*names: str) -> Callable[[F], F]:
    """Return a decorator that adds the flags of the declared options ``names`` to a command."""

    def decorate(command: F) -> F:
        for name in reversed(names):
            command = _create_flag(DECLARATIONS[name])(command)
        return command

    return decorate


SOLVING_OPTIONS = tuple(get_declarations(SolvingOptions))
RUNNING_OPTIONS = tuple(get_declarations(RunningOptions))
# ``part`` is excluded because only ``fit`` accepts it.
READING_OPTIONS = tuple(name for name in get_declarations(ReadingOptions) if name != "part")

sources_argument = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def pop_solving_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the solving options from ``options``, and return those that were given."""
    return {name: value for name in SOLVING_OPTIONS if (value := options.pop(name)) is not None}
