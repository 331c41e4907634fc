"""Completing a state of format version 1 from the metadata of its sources, at its first update."""

from dataclasses import replace
from typing import NamedTuple

from streampca.execution.verification import describe_revision, has_revised_rows
from streampca.incremental.followed import UpdateSources
from streampca.schema.quantity import UNKNOWN_QUANTITY
from streampca.stats.moments import Moments


class Upgrade(NamedTuple):
    """``revised`` has a clause for each location whose rows may now decode to other values."""

    moments: Moments
    sources: UpdateSources
    revised: dict[str, str]


def upgrade_state(moments: Moments, sources: UpdateSources, state_label: str) -> Upgrade:
    """Add the quantity and the time steps, which that format did not record."""
    job, features = sources.job, moments.features
    entries = [
        entry
        for entry in moments.manifest
        if not entry.is_removed and any(version.token is None for version in entry.versions)
    ]
    # A table has none of this metadata, and may be slow to open.
    if not entries or (features.names and not features.grid):
        return Upgrade(moments, sources, {})
    # It opens a source whatever its metadata, so that a disagreement is reported here.
    unchecked_job = replace(
        job,
        features=replace(job.features, quantity=UNKNOWN_QUANTITY),
        settings=replace(job.settings, allow_duplicate_times=True),
    )
    opener = UpdateSources(unchecked_job, sources.options, opener=sources.opener)
    quantity, completed, revised = job.features.quantity, [], {}
    for entry in entries:
        if job_input := opener.open_input(entry.location):
            info = job_input.source.info
            saved = info.schema.quantity
            saved = replace(saved, variable=None) if sources.options.variable else saved
            quantity = quantity.merge(saved, "the other data", f"{info.label}, in {state_label},")
            completed.append(replace(entry, times=info.load_times()))
            if has_revised_rows(entry, info):
                revised[entry.location] = describe_revision(info)
    moments = replace(
        moments,
        features=replace(features, quantity=quantity),
        manifest=moments.manifest.replace_entries(completed),
    )
    job = replace(job, features=replace(job.features, quantity=quantity))
    return Upgrade(moments, replace(sources, job=job), revised)
