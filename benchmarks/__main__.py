"""Prints each suite as a Markdown table."""

import tempfile
from pathlib import Path

import click

from benchmarks import arrays, gpu, kernels, layouts, local, remote, scaling, tables, updates, wide
from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.measurement import print_machine_info

# Each suite takes the data directory, the row-count scale and the names of the peers to run.
SUITES = {
    "dense": local.run_dense,
    "offset": local.run_offset,
    "memory": local.run_memory,
    "kernels": kernels.run_kernels,
    "scaling": scaling.run_scaling,
    "workers": scaling.run_workers,
    "small": local.run_small,
    "sparse": wide.run_sparse,
    "wide": wide.run_wide,
    "limits": wide.run_limits,
    "breadth": layouts.run_breadth,
    "interfaces": layouts.run_interfaces,
    "tables": tables.run_tables,
    "arrays": arrays.run_arrays,
    "checkpoint": local.run_checkpoint,
    "updates": updates.run_updates,
    "plan": remote.run_plan,
    "s3": remote.run_s3,
    "cluster": remote.run_cluster,
    "gpu": gpu.run_gpu,
    "large": local.run_large,
}
PEERS = [name for name in IMPLEMENTATIONS if not name.startswith("streampca")]


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    help="Directory that keeps the generated data between runs.",
)
@click.option("--scale", default=1.0, help="Factor applied to every row count.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice([*PEERS, "none"]),
    help="A peer library to run. Default: all installed.",
)
def main(suites, data, scale, peers):
    """Run the named suites, or all but 'large'."""
    print_machine_info()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (data or Path(temporary_directory)).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        for name in suites or [name for name in SUITES if name != "large"]:
            print(f"\n## {name}\n\n{SUITES[name].__doc__}")
            SUITES[name](directory, scale, peers or PEERS)


if __name__ == "__main__":
    main()
