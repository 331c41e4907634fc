"""Jobs that identify rows by index, on Dask graphs whose row order may differ between runs."""

from collections.abc import Callable
from typing import Any

from streampca.errors import StreamPCAError
from streampca.execution.planning.budget import MemoryBudget
from streampca.execution.planning.job import Job
from streampca.options import Options
from streampca.sources.base import Source
from streampca.sources.capabilities import GraphBacked, implements


def align_row_order(job: Job, options: Options) -> Job:
    """Return a job whose options refer to well-defined rows, or raise."""
    if not job.graph_sources:
        return job
    has_weights = any(each.source is not w.source for each in job.inputs for w in each.weights)
    if options.rows is not None:
        advice = "Or filter the collection itself, as in frame[condition]."
        # A slice alone pairs the rows with nothing, so it is not worth computing another block.
        is_slice = isinstance(options.rows, slice | range) and not (has_weights or options.part)
        check_row_order(job, options, "rows", advice, only_shuffles=is_slice)
    elif options.part is not None:
        check_row_order(job, options, "part", "For several processes, write it to disk first.")
    elif job.settings.is_order_dependent:
        check_row_order(job, options, "window or half_life")
    elif has_weights:
        if (shared := _share_shuffles(job)) is not None:
            return shared
        check_row_order(job, options, "weights", "Or pass the name of a column as weights.")
    return job


def check_row_order(
    job: Job, options: Options, subject: str, advice: str = "", *, only_shuffles: bool = False
) -> None:
    """Raise unless the row indices that ``subject`` uses are the same in every computation."""
    for source in job.graph_sources:
        if (not only_shuffles or _find_shuffles(source)) and not _has_stable_order(source, options):
            raise StreamPCAError(
                f"{subject} identifies rows by index, but the row order of {source.info.label} "
                "differs between computations, because of a shuffle or a random function. Call "
                'persist() on it first, sort it by a unique key, or pass shuffle_method="tasks" '
                f"to the shuffle. {advice}".rstrip()
            )


def pin_row_order(job: Job, options: Options) -> Job:
    """For the Gram solver, which pairs rows across passes: compute an unstable graph only once."""
    sources = job.graph_sources
    size = sum(source.info.row_count * source.info.row_bytes for source in sources)
    if sources and size > MemoryBudget.from_option(options.memory).target:
        advice = 'Or increase memory=, or pass solver="krylov".'
        check_row_order(job, options, 'solver="gram"', advice)
        return job
    if not any(_find_shuffles(each) or not _has_stable_order(each, options) for each in sources):
        return job
    from streampca.sources.dask.tasks import persist_blocks

    # One computation for all of them keeps the weights paired with their rows.
    blocks = persist_blocks(list(map(_list_blocks, job.graph_sources)), _get_client(options))
    by_id = dict(zip(map(id, job.graph_sources), blocks, strict=True))
    return _replace_blocks(job, lambda source: by_id[id(source)])


def _share_shuffles(job: Job) -> Job | None:
    """If the data and the weights derive from the same shuffles, a job that runs each once.

    Dask's optimizer would give each selection of columns its own shuffle.
    """
    if len(job.graph_sources) < len(job.sources) or not any(map(_find_shuffles, job.sources)):
        return None
    shared = _replace_blocks(job, lambda source: source.list_unoptimized_blocks())
    return shared if len(set(map(_find_shuffles, shared.sources))) == 1 else None


def _replace_blocks(job: Job, get_blocks: Callable[[GraphBacked], list[Any]]) -> Job:
    replaced = {
        id(source): source.with_blocks(get_blocks(source))
        for source in job.graph_sources
        if implements(source, GraphBacked)
    }
    return job.replace_sources(replaced)


def _list_blocks(source: Source) -> list[Any]:
    assert implements(source, GraphBacked)
    return source.list_blocks()


def _has_stable_order(source: Source, options: Options) -> bool:
    from streampca.sources.dask.row_order import has_stable_order

    return has_stable_order(_list_blocks(source), _get_client(options))


def _find_shuffles(source: Source) -> frozenset[Any]:
    from streampca.sources.dask.row_order import find_unordered_shuffles

    return find_unordered_shuffles(_list_blocks(source))


def _get_client(options: Options) -> Any:
    """None, which selects Dask's default scheduler, unless ``client`` is a `distributed.Client`."""
    return options.client if hasattr(options.client, "get") else None
