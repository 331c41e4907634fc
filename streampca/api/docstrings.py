"""Docstring entries that derive from the option declarations."""

import re
import textwrap
from collections.abc import Callable
from typing import Any, get_args

from streampca import options
from streampca.options import Declaration

_PLACEHOLDER = re.compile(r"^( *)\{(\w+)\}$", re.MULTILINE)


def _format_entry(option: Declaration) -> str:
    if option.choices:
        type_text = "{" + ", ".join(map(repr, option.choices)) + "}"
    else:
        types = get_args(option.annotation) or (option.annotation,)
        type_text = " or ".join(cls.__name__ for cls in types if cls not in (Any, type(None)))
    default = "optional" if option.default is None else f"default {option.default!r}"
    text = option.help + (f" Default: {option.default_text}." if option.default_text else "")
    description = textwrap.fill(text, 96, initial_indent="    ", subsequent_indent="    ")
    return f"{option.name} : {', '.join(filter(None, [type_text, default]))}\n{description}"


def _expand_placeholder(match: re.Match[str]) -> str:
    indentation, name = match.groups()
    if name in options.DECLARATIONS:
        declarations = [options.DECLARATIONS[name]]
    else:
        declarations = list(options.get_declarations(getattr(options, name)).values())
    return textwrap.indent("\n".join(map(_format_entry, declarations)), indentation)


def document_options[F: Callable[..., Any]](function: F) -> F:
    """Expand each docstring line such as ``{solver}`` or ``{SolvingOptions}`` to its entries."""
    if function.__doc__:  # It is None under ``python -OO``.
        function.__doc__ = _PLACEHOLDER.sub(_expand_placeholder, function.__doc__)
    return function
