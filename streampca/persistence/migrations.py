"""Converting the header of a state file from an earlier format version to the current one."""

from typing import Any


def migrate_header(header: dict[str, Any], version: int) -> dict[str, Any]:
    for migrate in _MIGRATIONS[version - 1 :]:
        migrate(header)
    return header


def _migrate_version_1(header: dict[str, Any]) -> None:
    """The state becomes one segment. Its tokens are taken once its fingerprints have matched."""
    header |= {"segments": [], "memory_probes": [], "memory_rows": False, "dependencies": []}
    header["features"]["selected"] = False
    for entry in header["ledger"]:
        entry["probes"] = [[*probe[:3], probe[4]] for probe in entry["probes"]]
        entry["versions"] = [[entry["done"], None, None]] if entry["done"] else []
        entry |= {"listed_in": None, "removed": False, "exhausted": False}


_MIGRATIONS = (_migrate_version_1,)
