"""pandapower's tap controllers, as objects or as the plain values that a JSON file holds of them."""

from typing import Any

import numpy as np
import pandas as pd

from gridgnn.errors import GridError
from gridgnn.grid.tables import NO_CONTROLLERS, Elements, TapControllers

TAP_CONTROLLERS = ("DiscreteTapControl", "ContinuousTapControl")


def _settings(controller: Any) -> dict[str, Any] | None:
    """None for any other controller, and for a subclass, which may act otherwise."""
    if isinstance(controller, dict):
        return controller if controller.get("class") in TAP_CONTROLLERS else None
    own = type(controller)
    is_known = own.__name__ in TAP_CONTROLLERS and own.__module__.startswith("pandapower.")
    return vars(controller) | {"class": own.__name__} if is_known else None


def _in_service(net: Any) -> pd.DataFrame:
    table = net.get("controller", pd.DataFrame())
    return table[table.in_service.to_numpy(bool)] if len(table) else table


def count_others(net: Any) -> int:
    """Of the controllers in service, those that move no tap."""
    return sum(_settings(controller) is None for controller in _in_service(net).get("object", ()))


def tap_controllers(net: Any, elements: Elements) -> TapControllers:
    parts = [NO_CONTROLLERS]
    for index, row in _in_service(net).iterrows():
        if (settings := _settings(row.get("object"))) is None:
            continue
        kind = next((settings[name] for name in ("element", "trafotable") if name in settings), "trafo")
        try:
            for trafo in np.ravel(settings["element_index" if "element_index" in settings else "tid"]):
                if trafo in net[kind].index:
                    element = np.flatnonzero(elements.kind == kind)[net[kind].index.get_loc(trafo)]
                    own = _controller(net, settings, kind, net[kind].loc[trafo])
                    levels = np.ravel(row.get("level", 0)).astype(float)
                    parts.append(TapControllers.of(len(levels), group=index, level=levels, element=element, **own))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise GridError(f"Controller {index}, a {settings['class']}, cannot be read: {error!r}.") from None
    controllers = TapControllers.stacked(parts)
    at_external_grid = net.bus.index.get_indexer(net.ext_grid.bus[net.ext_grid.in_service])
    return controllers.rows(~np.isin(controllers.bus, at_external_grid))


def _controller(net: Any, settings: dict[str, Any], kind: str, trafo: pd.Series) -> dict[str, Any]:
    def number(value: Any) -> float:
        return np.nan if pd.isna(value) else float(value)

    def own(name: str) -> float:
        """A controller of several transformers may have a value for each."""
        values = np.ravel(settings[name])
        trafos = np.ravel(settings.get("element_index", trafo.name)).tolist()
        return number(values[trafos.index(trafo.name) if len(values) > 1 else 0])

    side = settings["side"]
    step = number(trafo.tap_step_percent)
    is_continuous = settings["class"] == "ContinuousTapControl"
    is_turned = np.cos(np.radians(number(trafo.tap_step_degree))) < 0
    lowering = (-1) ** sum(map(int, (trafo.tap_side != "hv", side == "hv", step < 0, is_turned)))
    far = "mv" if kind == "trafo3w" and side == "mv" else "lv"
    bus_kv = net.bus.vn_kv
    ratio = trafo[f"vn_{far}_kv"] / trafo.vn_hv_kv * bus_kv[trafo.hv_bus] / bus_kv[trafo[f"{far}_bus"]]
    is_bounded = settings.get("check_tap_bounds", True)
    position = number(trafo.tap_pos)
    return {
        "bus": net.bus.index.get_loc(trafo[f"{side}_bus"]),
        "is_continuous": is_continuous,
        "low_pu": own("vm_set_pu" if is_continuous else "vm_lower_pu"),
        "high_pu": own("vm_set_pu" if is_continuous else "vm_upper_pu"),
        "tolerance": own("tol") if is_continuous else 0.0,
        "lowering": lowering,
        "step_pu": step / 100 * ratio,
        "position": number(trafo.tap_neutral) if np.isnan(position) else position,
        "least": number(trafo.tap_min),
        "most": number(trafo.tap_max),
        "is_bounded": bool(is_bounded),
    }
