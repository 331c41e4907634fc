"""How each library computes the top eigenvalues.

A factory does its imports, then returns the timed function ``run(path, component_count)``. Timing
includes reading ``path``, except for a sparse .npz, which is loaded first. Variances divide by N.
"""

from functools import cache, partial

import numpy as np
import zarr

from benchmarks.workloads import CHUNK_BYTES


def open_data(path):
    if str(path).endswith(".npz"):
        return _load_sparse(path)
    if str(path).endswith(".h5ad"):
        import anndata
        import h5py

        return anndata.io.sparse_dataset(h5py.File(path)["X"])
    return (
        np.load(path, mmap_mode="r")
        if str(path).endswith(".npy")
        else zarr.open_array(path, mode="r")
    )


@cache
def _load_sparse(path):
    from scipy import sparse

    return sparse.csr_matrix(sparse.load_npz(path))


def _load_into_memory(path):
    if str(path).endswith(".npz"):
        return _load_sparse(path)
    return np.load(path) if str(path).endswith(".npy") else open_data(path)[:]


def _get_batch_row_count(array):
    return CHUNK_BYTES // (array.shape[1] * array.dtype.itemsize)


def _iterate_batches(path):
    array = open_data(path)
    batch_row_count = _get_batch_row_count(array)
    return (
        np.asarray(array[start : start + batch_row_count])
        for start in range(0, array.shape[0], batch_row_count)
    )


def _read_rows(path, start, stop):
    rows = open_data(path)[start:stop]
    return rows.toarray() if hasattr(rows, "toarray") else np.asarray(rows)


def _open_dask_array(path):
    import dask
    import dask.array as da

    array = open_data(path)
    if isinstance(array, zarr.Array):
        # Dask's QR of a sketch is slow in blocks shorter than the sketch is wide.
        return da.from_zarr(
            array,
            chunks=(max(array.chunks[0], 100), array.shape[1]) if array.shape[1] > 4096 else None,
        )
    if str(path).endswith(".npz"):
        return da.from_array(array, (25_000, -1), name=False, asarray=False)
    # from_array would first copy the whole memory map.
    row_count, feature_count = array.shape
    batch_row_count = max(_get_batch_row_count(array), 1000)
    return da.concatenate(
        [
            da.from_delayed(
                dask.delayed(_read_rows)(path, start, start + batch_row_count),
                (min(batch_row_count, row_count - start), feature_count),
                array.dtype,
            )
            for start in range(0, row_count, batch_row_count)
        ]
    )


def _cast_to_float(array):
    return array if array.dtype.kind == "f" else array.astype("f4")


def _compute_top_eigenvalues(covariance, component_count):
    """Solve for the requested eigenpairs only, which is LAPACK's fastest option."""
    from scipy.linalg import eigh

    feature_count = len(covariance)
    index_range = feature_count - component_count, feature_count - 1
    return eigh(covariance, subset_by_index=index_range)[0][::-1]


def _convert_to_population_variances(variances, path):
    row_count = open_data(path).shape[0]
    return np.asarray(variances, "f8") * (row_count - 1) / row_count


def create_streampca(**options):
    import dask.threaded  # noqa: F401
    import scipy.linalg  # noqa: F401

    from streampca import pca

    def run(path, component_count):
        model = pca(
            _load_sparse(path) if str(path).endswith(".npz") else path, component_count, **options
        )
        run.solver_summary = f"{model.solver}, {model.passes} pass{'es' * (model.passes > 1)}"
        return model.variances

    return run


def create_dask_cov():
    import dask.array as da
    import scipy.linalg  # noqa: F401

    return lambda path, component_count: _compute_top_eigenvalues(
        da.cov(_open_dask_array(path), rowvar=False, ddof=0).compute(), component_count
    )


def create_incremental_pca():
    from sklearn.decomposition import IncrementalPCA

    def run(path, component_count):
        model = IncrementalPCA(component_count)
        for batch in _iterate_batches(path):
            model.partial_fit(batch)
        return _convert_to_population_variances(model.explained_variance_, path)

    return run


def create_sklearn_pca(iterations="auto", **options):
    from sklearn.decomposition import PCA

    def run(path, component_count):
        model = PCA(component_count, random_state=0, iterated_power=iterations, **options)
        return _convert_to_population_variances(
            model.fit(_load_into_memory(path)).explained_variance_, path
        )

    return run


def create_sklearn_randomized(iterations):
    """PCA's randomized solver takes no sparse input."""
    run = create_sklearn_pca(iterations, svd_solver="randomized", n_oversamples=22)
    return lambda path, component_count: (
        None if str(path).endswith(".h5ad") else run(path, component_count)
    )


def create_scanpy():
    import anndata
    import dask.array  # noqa: F401
    import scanpy as sc

    def run(path, component_count):
        # pp.pca also builds the scores, but lazily, so they cost nothing here.
        data = anndata.AnnData(_cast_to_float(_open_dask_array(path)))
        sc.pp.pca(data, component_count, svd_solver="covariance_eigh")
        return np.asarray(data.uns["pca"]["variance"], "f8")

    return run


def create_onedal():
    from sklearnex.covariance import IncrementalEmpiricalCovariance

    def run(path, component_count):
        model = IncrementalEmpiricalCovariance()
        for batch in _iterate_batches(path):
            model.partial_fit(_cast_to_float(batch))
        return _compute_top_eigenvalues(model.covariance_, component_count)

    return run


def create_dask_ml(iterations=None):
    from dask_ml.decomposition import PCA

    options = (
        {} if iterations is None else {"svd_solver": "randomized", "iterated_power": iterations}
    )

    def run(path, component_count):
        rows = _cast_to_float(_open_dask_array(path))
        # Its iterations do not normalize, and overflow float32.
        model = PCA(component_count, random_state=0, **options).fit(
            rows.astype("f8") if options else rows
        )
        return _convert_to_population_variances(model.explained_variance_, path)

    return run


def create_svd_compressed(iterations, compute=False):
    """With ``compute=False``, Dask holds the whole array in memory."""
    import dask.array as da

    def run(path, component_count):
        rows = _open_dask_array(path)
        centered = rows - rows.mean(axis=0).compute()
        settings = {"n_power_iter": iterations, "n_oversamples": 22, "iterator": "QR", "seed": 0}
        svd = da.linalg.svd_compressed(centered, component_count, compute=compute, **settings)
        return svd[1].compute().astype("f8") ** 2 / len(rows)

    return run


IMPLEMENTATIONS = {
    "streampca": create_streampca,
    "streampca single": partial(create_streampca, precision="single"),
    "dask.array.cov": create_dask_cov,
    "IncrementalPCA": create_incremental_pca,
    "scanpy": create_scanpy,
    "oneDAL": create_onedal,
    "dask-ml": create_dask_ml,
    "sklearn PCA in memory": create_sklearn_pca,
    "svd_compressed": partial(create_svd_compressed, compute=True),
    "svd_compressed in memory": create_svd_compressed,
    "sklearn randomized in memory": create_sklearn_randomized,
    "sklearn ARPACK in memory": partial(create_sklearn_pca, svd_solver="arpack"),
}
