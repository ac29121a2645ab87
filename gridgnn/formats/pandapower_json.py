"""Opening a pandapower JSON file without running code or reading other files."""

import json
from pathlib import Path
from typing import Any

import pandapower
import pandas as pd

from gridgnn.errors import GridError
from gridgnn.formats.pandapower_cells import empty_table
from gridgnn.formats.pandapower_controllers import TAP_CONTROLLERS

_TABLES = {"DataFrame", "Series"}
_NUMBERS = {f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)}
_DATA_CLASSES = {
    "pandapower.auxiliary": {"pandapowerNet"},
    "pandapower.control.util.characteristic": {"Characteristic", "SplineCharacteristic", "LogSplineCharacteristic"},
    "pandas": _TABLES | {"Index", "RangeIndex"},
    "pandas.core.frame": _TABLES,
    "pandas.core.series": _TABLES,
    "pandas.core.indexes.base": {"Index"},
    "pandas.core.indexes.range": {"RangeIndex"},
    "numpy": _NUMBERS | {"array", "bool", "bool_"},
    "builtins": {"tuple", "set", "frozenset", "complex"},
}
# Controllers, drawings and the like are never built. Only the settings of tap controllers are kept.
_IGNORED_MODULES = ("pandapower.control", "pandapower.timeseries", "pandapower.protection", "geopandas", "shapely")
_TABLE_KEYS = {"_module", "_class", "_object", "orient", "dtype", "typ", "is_multiindex", "is_multicolumn"} | {
    f"{axis}_{name}" for axis in ("index", "column") for name in ("name", "names")
}


def read_json(path: Path) -> Any:
    content = json.loads(path.read_bytes())
    is_a_net = isinstance(content, dict) and (content.get("_class") == "pandapowerNet" or "bus" in content)
    net = pandapower.from_json_string(json.dumps(_only_data(content, path))) if is_a_net else None
    if not isinstance(net, pandapower.pandapowerNet):
        raise GridError(f"{path} is not a pandapower network. Save it with pandapower.to_json.")
    # The conversion would look inside the controllers, which were left out. It gets none, and their rows come back.
    controllers = net.get("controller")
    net["controller"] = empty_table("controller")
    pandapower.convert_format(net, drop_invalid_geodata=True)
    if isinstance(controllers, pd.DataFrame):
        net["controller"] = controllers
    return net


def _only_data(value: Any, path: Path, is_content: bool = False) -> Any:
    """The same JSON, once every class that it names, also inside strings, is known to hold data alone."""
    if isinstance(value, list):
        return [_only_data(item, path) for item in value]
    if isinstance(value, str) and _may_name_a_class(value):
        try:
            return json.dumps(_only_data(json.loads(value), path))
        except json.JSONDecodeError:
            if is_content:  # a laxer parser might find a class in it
                raise
            return value  # a name such as [old] "Nord"
    if not isinstance(value, dict):
        return value
    if "_module" in value:
        module, name = str(value["_module"]), str(value.get("_class"))
        if name not in _DATA_CLASSES.get(module, ()):
            if not module.startswith(_IGNORED_MODULES):
                raise GridError(f"{path} asks to load {module}.{name}, which could run code. Save it without that.")
            return _plain(json.loads(value["_object"])) | {"class": name} if name in TAP_CONTROLLERS else None
        if name in _TABLES and (set(value) - _TABLE_KEYS or not str(value.get("_object")).startswith(("{", "["))):
            raise GridError(f"{path} has a table that points to another file. Save it with pandapower.to_json.")
    return {key: _only_data(item, path, key == "_object") for key, item in value.items()}


def _plain(value: Any) -> Any:
    """Without any class: a number or an array stands for itself. Texts are kept only if they are words."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        kept = {name: item for name, item in value.items() if name not in ("_module", "_class", "_object")}
        return _plain(value["_object"]) if "_object" in value else {name: _plain(item) for name, item in kept.items()}
    return None if isinstance(value, str) and not value.isidentifier() else value


def _may_name_a_class(text: str) -> bool:
    return text.lstrip().startswith(("{", "[")) and '"' in text and ("_module" in text or "\\u" in text)
