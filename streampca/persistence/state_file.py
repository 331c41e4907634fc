"""The state file: one .npz of plain arrays and a JSON header. docs/state-files.md describes it."""

import io
import json
import zipfile
from dataclasses import asdict, dataclass, field
from typing import IO, Any, Literal

import numpy as np

from streampca.array_types import Array
from streampca.errors import NotFoundError, ReadError, StreamPCAError
from streampca.filesystem.atomic import write_atomically
from streampca.filesystem.location import Location
from streampca.persistence.manifest_encoding import ManifestDecoder, ManifestEncoder
from streampca.persistence.migrations import migrate_header
from streampca.schema.features import Features
from streampca.schema.grid import Coordinate, Grid
from streampca.schema.quantity import Quantity
from streampca.sources.output_guard import check_output
from streampca.stats.moments import Moments
from streampca.stats.scatter.state import ScatterState
from streampca.stats.scatter.statistic import ScatterStatistic
from streampca.stats.scatter.window import WindowRows
from streampca.stats.segments import Segment
from streampca.stats.settings import Settings
from streampca.stats.statistic import SerializedState

FORMAT_VERSION = 2
_SCATTER_KEYS = (
    "mean",
    "mean_remainder",
    "scatter_lower",
    "scatter_diagonal",
    "gaps_masked",
    "gaps_imputed",
    "gaps_present",
    "gaps_products",
)
StateKind = Literal["moments", "accumulator", "model", "scores", "wide", "cursor", "statistic"]


@dataclass(frozen=True)
class StateFile:
    """``details`` and ``arrays`` hold the data specific to ``kind``."""

    kind: StateKind
    moments: Moments
    details: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)


def write_state(state: StateFile, output: Location) -> None:
    check_output(output, state.moments.manifest.list_locations())
    with write_atomically(output) as file:
        _write_archive(state, file)


def serialize_state_file(state: StateFile) -> bytes:
    buffer = io.BytesIO()
    _write_archive(state, buffer)
    return buffer.getvalue()


def _write_archive(state: StateFile, file: IO[bytes]) -> None:
    moments, encoder = state.moments, ManifestEncoder(state.moments.manifest)
    serialize_state = ScatterStatistic(moments.settings).serialize_state
    scatter = serialize_state(moments.scatter_state)
    roundoff = np.asarray(moments.unit_roundoff)
    segments = []
    segment_arrays: dict[str, Array] = {}
    for index, segment in enumerate(moments.segments):
        own_arrays, metadata = serialize_state(segment.state)
        rows = encoder.encode_segment_rows(segment.rows)
        segments.append({**metadata, "n_rows": segment.row_count, "rows": rows})
        segment_arrays |= {f"segment_{index}_{key}": array for key, array in own_arrays.items()}
    header = {
        "kind": state.kind,
        **scatter.metadata,
        "dropped": moments.dropped,
        "features": _encode_features(moments.features),
        "settings": moments.settings.to_json(),
        **encoder.encode_manifest(),
        "segments": segments,
        **({"shared_digest": moments.shared_digest} if moments.shared_digest else {}),
        **({"unit_roundoff": roundoff.tolist()} if roundoff.any() else {}),
        "held": len(moments.window_rows),
        "details": state.details,
        "arrays": list(state.arrays),
    }
    arrays = {
        "format_version": np.array(FORMAT_VERSION),
        "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
        "row_patterns": np.frombuffer(encoder.patterns, np.uint8),
        **{f"held_rows_{i}": window_rows.rows for i, window_rows in enumerate(moments.window_rows)},
        **{
            f"held_weights_{i}": window_rows.weights
            for i, window_rows in enumerate(moments.window_rows)
        },
        **state.arrays,
        **scatter.arrays,
        **segment_arrays,
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            details = zipfile.ZipInfo(f"{name}.npy")
            if name == "header":
                # The manifest of many files is repetitive text.
                details.compress_type, details.compress_level = zipfile.ZIP_DEFLATED, 1
            with archive.open(details, "w", force_zip64=True) as member:
                if name.endswith("scatter_lower") and name not in state.arrays:
                    _write_triangle(member, array)
                else:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _write_triangle(file: IO[bytes], matrix: Array) -> None:
    """Row by row, so that saving needs no second copy of a large matrix."""
    size = len(matrix) * (len(matrix) + 1) // 2
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f8", "fortran_order": False, "shape": (size,)}
    )
    for index, row in enumerate(matrix):
        file.write(row[: index + 1].astype("<f8", copy=False).data)


def read_state(location: Location) -> StateFile:
    if not location.exists():
        raise NotFoundError(f"{location.label} does not exist.")
    try:
        file = location.fs.open(location.path, "rb")
    except Exception as error:
        raise ReadError(f"Cannot read {location.label}: {location.describe_error(error)}") from None
    with file:
        return parse_state(file, location)


def parse_state(file: IO[bytes], location: Location) -> StateFile:
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if "format_version" not in arrays:
                raise StreamPCAError(f"{location.label} is not a streampca state file.")
            if (version := int(arrays["format_version"])) > FORMAT_VERSION:
                raise StreamPCAError(
                    f"{location.label} has format version {version}, but this streampca reads "
                    f"only up to {FORMAT_VERSION}. It was saved by a newer release; "
                    "upgrade streampca."
                )
            if (corrupt_member := arrays.zip.testzip()) is not None:  # type: ignore[union-attr]
                raise ValueError(f"{corrupt_member} fails its checksum")
            return _decode_archive(arrays, version)
    except StreamPCAError:
        raise
    except Exception as error:  # A corrupt zip file raises many exception types.
        raise ReadError(
            f"{location.label} is damaged or is not a streampca state file: "
            f"{location.describe_error(error)}"
        ) from None


def _decode_archive(arrays: Any, version: int) -> StateFile:
    header = migrate_header(json.loads(arrays["header"].tobytes()), version)
    features = _decode_features(header["features"])
    settings, decoder = (
        Settings(**header["settings"]),
        ManifestDecoder(header, arrays["row_patterns"]),
    )

    def decode_state(prefix: str, metadata: dict[str, Any]) -> ScatterState:
        keys = [key for key in _SCATTER_KEYS if prefix + key in arrays]
        loaded = _unpack_arrays({key: arrays[prefix + key] for key in keys}, features.count)
        return ScatterStatistic(settings).deserialize_state(SerializedState(loaded, metadata))

    indices, roundoff = range(header["held"]), header.get("unit_roundoff", 0)
    moments = Moments(
        decode_state("", header),
        features,
        settings,
        decoder.manifest,
        header["dropped"],
        tuple(WindowRows(arrays[f"held_rows_{i}"], arrays[f"held_weights_{i}"]) for i in indices),
        tuple(
            Segment(
                decode_state(f"segment_{i}_", saved),
                decoder.decode_segment_rows(saved["rows"]),
                saved["n_rows"],
            )
            for i, saved in enumerate(header["segments"])
        ),
        header.get("shared_digest"),
        np.array(roundoff) if isinstance(roundoff, list) else float(roundoff),
    )
    extras = {name: arrays[name] for name in header["arrays"]}
    return StateFile(header["kind"], moments, header["details"], extras)


def _unpack_arrays(loaded: dict[str, Array], feature_count: int) -> dict[str, Array]:
    """Validate the arrays of one scatter state, and expand its packed triangle."""
    is_diagonal = "scatter_diagonal" in loaded
    matrix_key = "scatter_diagonal" if is_diagonal else "scatter_lower"
    checked = [loaded[key] for key in ("mean", "mean_remainder", matrix_key)]
    packed_size = feature_count if is_diagonal else feature_count * (feature_count + 1) // 2
    if [array.shape for array in checked] != [(feature_count,), (feature_count,), (packed_size,)]:
        raise ValueError(f"its array shapes do not match n_features={feature_count}")
    if not all(np.isfinite(array).all() for array in checked):
        raise ValueError("it contains NaN or infinite values")
    if not is_diagonal:
        packed, loaded[matrix_key] = loaded[matrix_key], np.zeros((feature_count, feature_count))
        for index, row in enumerate(loaded[matrix_key]):
            row[: index + 1] = packed[index * (index + 1) // 2 :][: index + 1]
    return loaded


def _convert_lists_to_tuples(value: Any) -> Any:
    """Convert the lists in a JSON value to tuples, recursively."""
    if isinstance(value, dict):
        return {key: _convert_lists_to_tuples(item) for key, item in value.items()}
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _decode_features(saved: dict[str, Any]) -> Features:
    saved = _convert_lists_to_tuples(saved)
    if grid := saved["grid"]:
        coords = (Coordinate(c["name"], c["dims"], c["values"], c["units"]) for c in grid["coords"])
        grid = Grid(grid["shape"], grid["dims"], tuple(coords))
    return Features(
        count=saved["count"],
        source_column_count=saved["source_width"],
        names=saved["names"],
        positions=saved["positions"],
        left_out=saved["left_out"],
        grid=grid,
        is_l2_subset=saved["narrowed"],
        is_selected=saved["selected"],
        quantity=Quantity(**saved.get("quantity", {})),
    )


def _encode_features(features: Features) -> dict[str, Any]:
    grid = features.grid and {
        "shape": features.grid.shape,
        "dims": features.grid.dims,
        "coords": [
            {"name": c.name, "dims": c.dims, "values": c.values, "units": c.units}
            for c in features.grid.coords
        ],
    }
    return {
        "count": features.count,
        "source_width": features.source_column_count,
        "names": features.names,
        "positions": features.positions,
        "left_out": features.left_out,
        "grid": grid,
        "narrowed": features.is_l2_subset,
        "selected": features.is_selected,
        **({"quantity": asdict(features.quantity)} if features.quantity != Quantity() else {}),
    }
