"""From a file or a pypowsybl network to a `Grid`."""

import logging
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gridgnn.errors import GridError
from gridgnn.formats.powsybl.assembly import grid_of
from gridgnn.formats.powsybl.psse import NO_EXTRAS, PsseExtras, read_extras
from gridgnn.formats.powsybl.tables import PowsyblTables, read_tables, refuse_unsupported, voltage_dependent_loads
from gridgnn.grid.model import Edits, Grid

MAX_UNPACKED_BYTES = 4_000_000_000


def read_powsybl(path: Path) -> Grid:
    networks = _pypowsybl_networks(path)
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise GridError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES // 10**9} GB, the limit for a grid.")
            for name in (name for name in archive.namelist() if name.lower().endswith((".raw", ".rawx"))):
                raise GridError(f"{path} holds the PSS/E case {name}. Unpack it, and give that file.")
    network = networks.load(path.absolute())  # Java keeps the working folder that it started in
    return _read(network, path.name, read_extras(path) if network.source_format == "PSS/E" else NO_EXTRAS)


def from_powsybl(network: Any) -> Grid:
    return _read(_copy(network), network.name or network.id, NO_EXTRAS)


def _copy(network: Any) -> Any:
    """Through XML, as `deepcopy` makes Java print warnings."""
    from pypowsybl.network import load_from_string

    return load_from_string("copy.xiidm", network.save_to_string("XIIDM"))


def _pypowsybl_networks(path: Path) -> Any:
    """Its import warns of an extra of its own that nothing here needs."""
    logger = logging.getLogger("powsybl")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        import pypowsybl.network
    except ImportError:
        raise GridError(f'{path.name} needs pypowsybl. In a clone of gridgnn, run: pip install ".[powsybl]"') from None
    finally:
        logger.disabled = was_disabled
    return pypowsybl.network


def _read(network: Any, name: str, extras: PsseExtras) -> Grid:
    """With every breaker retained, a bus ends where protection could cut it off."""
    breakers = network.get_switches(attributes=["kind", "retained", "node1"]).query("kind == 'BREAKER' and node1 >= 0")
    if len(ids := breakers.index[~breakers.retained]):
        network.update_switches(id=list(ids), retained=[True] * len(ids))
    tables = read_tables(network)
    refuse_unsupported(network, tables, name)
    extras.refuse_dropped(tables, name)
    notes: tuple[str, ...] = ()
    if len(loads := voltage_dependent_loads(network, tables)):
        if network.source_format == "PSS/E":
            raise GridError(f"{name}: {loads[0]} is a voltage-dependent load, which is not supported.")
        count = f"{len(loads):,}, such as {loads[0]}"
        notes = (f"Loads draw constant power, as in PowSyBl. The file has a voltage dependence for {count}.",)
    return _Reader(name, network, tables, extras, notes).grid(Edits())


@dataclass(frozen=True, eq=False)
class _Reader:
    name: str
    network: Any
    tables: PowsyblTables
    extras: PsseExtras
    notes: tuple[str, ...]

    def grid(self, edits: Edits) -> Grid:
        tables = self._edited(edits) if edits.switched_in or edits.taps else self.tables
        grid = grid_of(self.name, tables, self.extras, edits.apart)
        return replace(grid, notes=(*grid.notes, *self.notes), reread=self.grid)

    def _edited(self, edits: Edits) -> PowsyblTables:
        from pypowsybl import PyPowsyblError

        network = _copy(self.network)
        try:
            for _, index in edits.switched_in:
                network.connect(index)
            changers = network.get_ratio_tap_changers(), network.get_phase_tap_changers()
            for kind, index, position in edits.taps:
                _set_tap(network, changers, f"{self.name}: {kind} {index}", index, position)
            tables = read_tables(network).in_the_order_of(self.tables)
            started = [index for kind, index in edits.switched_in if kind == "gen"]
            tables.generators.loc[started, "condenser"] = True  # which runs even at 0 MW
            return tables
        except (KeyError, PyPowsyblError) as error:
            raise GridError(f"{self.name} cannot be switched as the profile says: {error}") from error


def _set_tap(network: Any, changers: tuple[Any, Any], label: str, index: str, position: float) -> None:
    ratio, phase = (table[table.index == index] for table in changers)
    if len(ratio) + len(phase) != 1:
        raise GridError(
            f"{label} has {len(ratio) + len(phase)} tap changers. A profile can set the tap of one with one."
        )
    changer = (ratio if len(ratio) else phase).iloc[0]
    if position not in range(changer.low_tap, changer.high_tap + 1):
        raise GridError(f"{label} has no tap_pos {position:g}. It has {changer.low_tap} to {changer.high_tap}.")
    kind = "ratio" if len(ratio) else "phase"
    if changer.side:
        winding = ("ONE", "TWO", "THREE").index(changer.side) + 1
        network.update_3_windings_transformers(id=index, **{f"{kind}_tap_position{winding}": int(position)})
    else:
        getattr(network, f"update_{kind}_tap_changers")(id=index, tap=int(position))
