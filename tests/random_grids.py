"""Seeded awkward networks: three voltage levels, switches, weak feeders and odd branches."""

import pandapower as pp

from tests.grids import OVERHEAD


def _transmission(net, rng):
    buses = list(pp.create_buses(net, rng.integers(3, 9), 110))
    for place, bus in enumerate(buses[1:], start=1):
        pp.create_line(net, buses[rng.integers(place)], bus, rng.uniform(2, 60), OVERHEAD)
    for _ in range(rng.integers(1, 4)):
        pp.create_line(
            net, *rng.choice(buses, 2, replace=False), rng.uniform(2, 60), OVERHEAD, parallel=rng.integers(1, 3)
        )
    slack, *others = rng.permutation(buses)
    pp.create_ext_grid(net, slack, vm_pu=rng.uniform(0.99, 1.05), va_degree=(angle := rng.uniform(-170, 170)))
    if rng.random() < 0.15:
        pp.create_ext_grid(net, others.pop(), vm_pu=rng.uniform(0.99, 1.03), va_degree=angle + rng.uniform(-2, 2))
    for bus in others[: rng.integers(0, 4)]:
        vm_pu = rng.uniform(0.99, 1.04)
        for _ in range(rng.integers(1, 3)):
            limits = {"min_q_mvar": -rng.uniform(1, 25), "max_q_mvar": rng.uniform(1, 25)}
            pp.create_gen(
                net, bus, rng.uniform(5, 30), vm_pu, slack_weight=rng.uniform(0.1, 2), min_p_mw=-1e4, **limits
            )
    stress = rng.choice([1, 1, 1, 3])
    for bus in buses:
        pp.create_load(
            net, bus, stress * rng.uniform(0, 25), stress * rng.uniform(-2, 9), scaling=rng.uniform(0.5, 1.1)
        )
    return buses


def _oddities(net, rng, buses):
    def pair():
        return rng.choice(buses, 2, replace=False)

    if rng.random() < 0.3:
        pp.create_impedance(net, *pair(), 0.02, 0.2, 100, rtf_pu=0.03, xtf_pu=0.25)
    if rng.random() < 0.3:  # a series capacitor
        (first, last), middle = pair(), pp.create_bus(net, 110)
        pp.create_line(net, first, middle, 50, OVERHEAD)
        pp.create_line_from_parameters(net, middle, last, 1, 0.01, -rng.uniform(2, 14), 0, 0.5)
    if rng.random() < 0.3:
        pp.create_transformer_from_parameters(net, *pair(), 100, 110, 110, 0.3, 12, 20, 0.05, rng.uniform(-8, 8))
    if rng.random() < 0.4:
        twin = pp.create_bus(net, 110)
        z_ohm = rng.choice([0, 0.1, 1e-4])
        pp.create_switch(net, rng.choice(buses), twin, "b", z_ohm=z_ohm, in_ka=0.2)
        pp.create_load(net, twin, rng.uniform(1, 10), 1)
    line = rng.choice(net.line.index)
    pp.create_switch(net, net.line.from_bus[line], line, "l", closed=rng.random() < 0.7, in_ka=0.3)
    if rng.random() < 0.3:
        pp.create_shunt(net, rng.choice(buses), rng.uniform(-10, 5))


def _feeder(net, rng, root, kv, line_type, length_km, load_mw):
    buses = [root]
    for _ in range(rng.integers(2, 7)):
        buses.append(pp.create_bus(net, kv))
        pp.create_line(
            net, buses[-2 if rng.random() < 0.8 else 0], buses[-1], length_km * rng.uniform(0.02, 1), line_type
        )
        pp.create_load(net, buses[-1], load_mw * rng.random(), load_mw * rng.uniform(0, 0.3))
    pp.create_sgen(
        net, buses[-1], 2 * load_mw * rng.random(), load_mw * rng.uniform(-0.3, 0.3), max_q_mvar=0.1 * load_mw
    )
    if rng.random() < 0.6:  # a ring, whose outages leave a long and weak path
        pp.create_line(net, buses[-1], root, 2 * length_km * rng.uniform(0.1, 1), line_type)
    return buses


def awkward_network(rng):
    net = pp.create_empty_network(sn_mva=rng.choice([1, 10, 100]))
    high = _transmission(net, rng)
    _oddities(net, rng, high)
    medium = pp.create_bus(net, 20)
    if rng.random() < 0.3:
        tertiary = pp.create_bus(net, 10)
        pp.create_transformer3w(net, rng.choice(high), medium, tertiary, "63/25/38 MVA 110/20/10 kV", tap_pos=1)
        pp.create_load(net, tertiary, 4, 1)
    else:
        at = rng.choice(high)
        for _ in range(rng.integers(1, 3)):
            trafo = pp.create_transformer(net, at, medium, "25 MVA 110/20 kV", tap_pos=rng.integers(-3, 3))
        pp.create_switch(net, medium, trafo, "t", in_ka=0.4)
    buses = _feeder(net, rng, medium, 20, "NA2XS2Y 1x95 RM/25 12/20 kV", 8, 1.5)
    if rng.random() < 0.7:
        low = pp.create_bus(net, 0.4)
        pp.create_transformer(net, rng.choice(buses), low, "0.25 MVA 20/0.4 kV")
        _feeder(net, rng, low, 0.4, "NAYY 4x50 SE", 0.5, 0.02)
    return net
