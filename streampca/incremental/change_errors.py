"""The refusals of an update whose sources have changed. No advice loses or doubles rows."""

from collections.abc import Sequence

from streampca.errors import StreamPCAError
from streampca.formatting import format_list

_REPLACE = 'on_change="replace"'


def format_locations(locations: Sequence[str]) -> str:
    return format_list([location.split("::removed-")[0] for location in locations], 3)


def describe_removal(locations: Sequence[str]) -> str:
    return f"{format_locations(locations)} {'was' if len(locations) == 1 else 'were'} removed"


def format_causes(causes: Sequence[str]) -> str:
    others = f"; {len(causes) - 3:,} more sources have changed" if len(causes) > 3 else ""
    return "; ".join(causes[:3]) + others


def create_removal_error(locations: Sequence[str], state_label: str) -> StreamPCAError:
    return StreamPCAError(
        f"{describe_removal(locations)}, but {state_label} has counted those rows. If they were "
        f"rewritten into other files, or should leave the state, pass {_REPLACE}. If they should "
        'stay, and new files hold only new rows, pass on_change="keep". The choice is saved.'
    )


def create_modification_error(
    causes: Sequence[str], state_label: str, on_change: str
) -> StreamPCAError:
    consequence = "That choice is saved, and also takes the rows of removed files out of the state."
    if on_change == "keep":
        consequence = (
            "Rows that earlier updates have kept stay, but those of files removed since then would "
            'leave the state. That choice is saved, so pass on_change="keep" again afterward.'
        )
    return StreamPCAError(
        f"{format_causes(causes)}. {state_label} was computed from the earlier rows. Restore the "
        f"data, or pass {_REPLACE} to recompute them. {consequence}"
    )


def create_cursor_error(causes: Sequence[str], state_label: str) -> StreamPCAError:
    return StreamPCAError(
        f"{format_causes(causes)}. since={state_label!r} records the earlier rows as scored. "
        "Restore the data to continue. A new cursor would score every row again."
    )


def create_empty_listing_error(path_label: str, state_label: str) -> StreamPCAError:
    return StreamPCAError(
        f"{path_label} lists no data file, so {_REPLACE} would take all its rows out of "
        f"{state_label}. Check that it is mounted, and update again when it has data."
    )


def create_unreadable_error(
    causes: Sequence[str], unreadable: str, state_label: str
) -> StreamPCAError:
    return StreamPCAError(
        f"{format_causes(causes)}. {_REPLACE} cannot recompute those rows, because {state_label} "
        f"has merged them with the rows of {unreadable}, which this update cannot read again. "
        "Restore the changed data, or name those sources too if they are still stored. A new state "
        "would lack their rows."
    )
