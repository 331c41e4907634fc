"""The benchmark data and its expected variances."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import zarr

COMPONENT_COUNT = 10
CHUNK_BYTES = 16_000_000


@dataclass(frozen=True)
class Workload:
    file_format: str
    row_count: int
    feature_count: int
    dtype: str
    offset: float = 0.0
    # "power" has 200 directions whose variances decay as 1/i and scale with feature_count.
    # "tf-idf" is sparse, and has documents of 60 topics.
    spectrum: str = "geometric"
    density: float | None = None
    component_count: int = COMPONENT_COUNT

    @property
    def name(self) -> str:
        offset = f" + {self.offset:g}" if self.offset else ""
        density = f", {self.density:.0%} density" if self.density else ""
        density = ", TF-IDF" if self.spectrum == "tf-idf" else density
        shape = f"{self.row_count:,}×{self.feature_count:,}"
        return f"{self.file_format} {shape} {self.dtype}{offset}{density}"

    @property
    def chunk_row_count(self) -> int:
        return min(
            self.row_count, CHUNK_BYTES // (self.feature_count * np.dtype(self.dtype).itemsize)
        )

    @property
    def nbytes(self) -> int:
        return self.row_count * self.feature_count * np.dtype(self.dtype).itemsize

    def scale(self, factor: float) -> Workload:
        """Scale row_count. Below 0.1, also cap feature_count, which sets the solver's time."""
        feature_count = self.feature_count if factor >= 0.1 else min(self.feature_count, 32)
        return replace(
            self,
            row_count=max(200, int(self.row_count * factor)),
            feature_count=feature_count,
            component_count=min(self.component_count, max(COMPONENT_COUNT, feature_count // 3)),
        )

    def iterate_batches(self):
        """Yield batches of a low-rank signal with decaying variances, plus unit noise."""
        rng = np.random.default_rng(self.feature_count)
        signal_rank = min(self.feature_count, 40 if self.spectrum == "geometric" else 200)
        standard_deviations = 8 * 0.9 ** np.arange(signal_rank)
        if self.spectrum == "power":
            standard_deviations = np.sqrt(0.05 * self.feature_count / np.arange(1, signal_rank + 1))
        directions = np.linalg.qr(rng.standard_normal((self.feature_count, signal_rank)))[0].T
        mixing = (directions * standard_deviations[:, None]).astype("f4")
        for start in range(0, self.row_count, self.chunk_row_count):
            batch_row_count = min(self.chunk_row_count, self.row_count - start)
            batch = rng.standard_normal(
                (batch_row_count, self.feature_count), "f8" if self.dtype == "float64" else "f4"
            )
            batch += rng.standard_normal((batch_row_count, signal_rank), "f4") @ mixing
            batch = (
                np.clip(20 * batch + 128, 0, 255) if self.dtype == "uint8" else batch + self.offset
            )
            yield batch.astype(self.dtype)

    def create_sparse_matrix(self):
        """Generate counts in groups of decreasing size, each with denser marker columns."""
        from scipy import sparse

        rng, sizes, blocks = np.random.default_rng(self.feature_count), 1 / np.arange(1, 101), []
        is_marker = rng.random((len(sizes), self.feature_count)) < self.density
        probabilities = (self.density / 2 + is_marker / 2).astype("f4")
        for start in range(0, self.row_count, self.chunk_row_count):
            groups = rng.choice(
                len(sizes), min(self.chunk_row_count, self.row_count - start), p=sizes / sizes.sum()
            )
            is_nonzero = rng.random((len(groups), self.feature_count), "f4") < probabilities[groups]
            blocks.append(sparse.csr_array(is_nonzero).astype(self.dtype))
            blocks[-1].data += rng.poisson(1, blocks[-1].nnz)
        return sparse.vstack(blocks, format="csr")

    def create_tfidf_matrix(self):
        """Generate documents of about 100 words. Each topic perturbs Zipf's law for the words."""
        from scipy import sparse
        from sklearn.feature_extraction.text import TfidfTransformer

        rng, sizes, rows, columns = np.random.default_rng(0), 1 / np.arange(3, 63), [], []
        topics = rng.choice(len(sizes), self.row_count, p=sizes / sizes.sum())
        for topic in range(len(sizes)):
            rates = rng.lognormal(0, 1.2, self.feature_count) / (10 + np.arange(self.feature_count))
            documents = np.flatnonzero(topics == topic)
            rows.append(np.repeat(documents, rng.poisson(100, len(documents))))
            columns.append(rng.choice(len(rates), len(rows[-1]), p=rates / rates.sum()))
        coordinates = tuple(np.concatenate(each).astype("i4") for each in (rows, columns))
        shape = self.row_count, self.feature_count
        counts = sparse.csr_array((np.ones(len(coordinates[0])), coordinates), shape=shape)
        return sparse.csr_array(TfidfTransformer().fit_transform(counts), dtype=self.dtype)

    def _write_sparse(self, path: Path):
        import anndata
        from scipy import sparse

        is_text = self.spectrum == "tf-idf"
        matrix = self.create_tfidf_matrix() if is_text else self.create_sparse_matrix()
        if self.file_format == "npz":
            sparse.save_npz(path, matrix, compressed=False)
        else:
            anndata.AnnData(matrix).write_h5ad(path)
        return _compute_arpack_variances(matrix.astype("f8"), self.component_count)

    def materialize(self, directory: Path) -> Path:
        """Return the path of the data, writing it and its expected variances on first use."""
        stem = f"{self.row_count}x{self.feature_count}-{self.dtype}-{self.density or self.offset:g}"
        path, shape = directory / f"{stem}.{self.file_format}", (self.row_count, self.feature_count)
        expected_path = directory / f"{stem}-{self.file_format}.txt"
        if self.density and not expected_path.exists():
            np.savetxt(expected_path, self._write_sparse(path))
        if not expected_path.exists():
            if self.file_format == "npy":
                target = np.lib.format.open_memmap(path, "w+", self.dtype, shape)
            else:
                chunks = (self.chunk_row_count, self.feature_count)
                target = zarr.create_array(
                    path, shape=shape, chunks=chunks, dtype=self.dtype, overwrite=True
                )
            for index, batch in enumerate(self.iterate_batches()):
                target[index * self.chunk_row_count : index * self.chunk_row_count + len(batch)] = (
                    batch
                )
            if self.feature_count > 4096:
                np.savetxt(
                    expected_path,
                    _compute_arpack_variances(target[...].astype("f8"), COMPONENT_COUNT),
                )
            else:
                np.savetxt(expected_path, _compute_two_pass_variances(target, self.chunk_row_count))
        return path

    def load_expected_variances(self, directory: Path) -> np.ndarray:
        path = self.materialize(directory)
        return np.loadtxt(directory / f"{path.stem}-{self.file_format}.txt")


def _compute_two_pass_variances(data, chunk_row_count: int) -> np.ndarray:
    """In float64, after subtracting the first row, dividing by N."""
    first_row, starts = data[0].astype("f8"), range(0, data.shape[0], chunk_row_count)
    mean = (
        sum((data[i : i + chunk_row_count] - first_row).sum(axis=0) for i in starts) / data.shape[0]
    )
    centered = (data[i : i + chunk_row_count] - first_row - mean for i in starts)
    scatter = sum(block.T @ block for block in centered)
    return np.linalg.eigvalsh(scatter / data.shape[0])[::-1][:COMPONENT_COUNT]


def _compute_arpack_variances(data, component_count: int) -> np.ndarray:
    """For float64 data in memory whose mean is no larger than its standard deviation."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    (row_count, feature_count), mean = data.shape, data.mean(axis=0)

    def multiply(vector):
        return (data @ vector - mean @ vector) @ data / row_count

    operator = LinearOperator((feature_count, feature_count), multiply, dtype="f8")
    return np.sort(eigsh(operator, component_count, tol=1e-10, return_eigenvectors=False))[::-1]


def write_repeated_store(source: Path, repeat_count: int, target: Path) -> Path:
    """Concatenate copies of a chunk-aligned store, which keeps its covariance."""
    array = zarr.open_array(source, mode="r")
    chunk_count = -(-array.shape[0] // array.chunks[0])
    shape = (array.shape[0] * repeat_count, array.shape[1])
    zarr.create_array(target, shape=shape, chunks=array.chunks, dtype=array.dtype, overwrite=True)
    for chunk_index in range(chunk_count * repeat_count):
        shutil.copytree(
            source / "c" / str(chunk_index % chunk_count), target / "c" / str(chunk_index)
        )
    return target


SHAPES = [
    (8_000_000, 16, "float64"),
    (2_000_000, 128, "float32"),
    (320_000, 768, "float32"),
    (640_000, 784, "uint8"),
    (32_000, 4096, "float32"),
]
DENSE = [Workload("zarr", *shape) for shape in SHAPES] + [Workload("npy", *s) for s in SHAPES[:4]]
OFFSET = [
    Workload("zarr", 200_000, 16, "float64", 1e9),
    Workload("zarr", 200_000, 16, "float32", 1e3),
]
SPARSE = [
    Workload("npz", 300_000, 2000, "float32", density=d, component_count=50) for d in (0.02, 0.08)
]
WIDE = [
    Workload("zarr", 2000, 200_000, "float32", spectrum="power"),
    Workload("zarr", 20_000, 20_000, "float32", spectrum="power"),
    Workload("h5ad", 200_000, 20_000, "float32", density=0.03),
    Workload(
        "npz", 12_000, 15_000, "float64", spectrum="tf-idf", density=0.006, component_count=100
    ),
]
