"""The boundary condition at one face: a prescribed inflow, or an outlet.

An outlet is a Thévenin equivalent: an impedance, and the pressure that it has at zero flow.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import fft

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, require, warn
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.flow.schema import wrap_waveform

# Both are heuristics that were not fitted.
START_TIME_TOLERANCE = 1e-6  # a first time that counts as 0, over the period
MAX_NET_BACKFLOW = 0.01  # an inflow's negative mean, over its mean absolute value

NONZERO_START_TIME = FindingType(
    "nonzero_start_time",
    Severity.WARNING,
    "The {waveform}'s times start at {start_time:g}, not 0. Here it repeats with a period of "
    "{period:g}. svZeroDSolver would start at 0 and extrapolate outside its times, with a "
    "different result. Start the times at 0.",
)


@dataclass(frozen=True, eq=False)
class Waveform:
    """One cycle of a quantity, interpolated linearly between the given times.

    As in svZeroDSolver, the period is ``time[-1] - time[0]``: the last point closes the cycle.

    Args:
        time: Strictly increasing times, (point,), in the runs' unit.
        values: The value at each time, (point,), in the runs' unit.
    """

    time: Array
    values: Array
    _noun = "waveform"  # in messages
    _value_noun = "value"

    def __post_init__(self) -> None:
        noun = self._noun
        value_noun = self._value_noun
        try:
            time, values = np.array([self.time, self.values], dtype=float)
        except (TypeError, ValueError) as error:
            raise BayesCardioError(
                f"The {noun}'s times and {value_noun}s must be lists of numbers. "
                f"Pass one {value_noun} for each time."
            ) from error
        require(
            time.ndim == 1 and len(time) > 1 and np.isfinite([time, values]).all(),
            f"The {noun} requires at least two times and {value_noun}s, all finite. "
            "Pass one whole cycle.",
        )
        require(
            (np.diff(time) > 0).all(),
            f"The {noun}'s times must be strictly increasing. Sort them, and remove duplicates.",
        )
        object.__setattr__(self, "time", time)
        object.__setattr__(self, "values", values)
        start_time = float(time[0])
        if abs(start_time) > START_TIME_TOLERANCE * self.period:
            warn(
                NONZERO_START_TIME.create(waveform=noun, start_time=start_time, period=self.period)
            )

    @property
    def period(self) -> float:
        """The duration of the cycle."""
        return float(self.time[-1] - self.time[0])

    def at(self, time: Array) -> Array:
        """Interpolate the periodic waveform.

        Args:
            time: Any times, inside or outside the cycle.

        Returns:
            The values, with the shape of `time`.
        """
        return np.interp(self.time[0] + (time - self.time[0]) % self.period, self.time, self.values)

    def to_svzerod(self, symbol: str = "Q") -> dict[str, list[float]]:
        """Convert to svZeroDSolver's ``bc_values``.

        Args:
            symbol: The key of the values.

        Returns:
            The same cycle, over times from 0, which is where svZeroDSolver reads it.
        """
        time, values = wrap_waveform(self.time, self.values)
        return {"t": time.tolist(), symbol: values.tolist()}


class Inflow(Waveform):
    """One cycle of flow into the vessel. See `Waveform`.

    Args:
        time: Strictly increasing times, (point,), in the runs' unit.
        flow: The flow at each time, (point,), positive inward, in the runs' unit.
    """

    _noun = "inflow"
    _value_noun = "flow"

    def __init__(self, time: Array, flow: Array) -> None:
        super().__init__(time, flow)
        require(self.flow.any(), "The inflow is zero at all times. Pass the flow into the vessel.")
        net_volume = np.trapezoid(self.flow, self.time)
        require(
            net_volume >= -MAX_NET_BACKFLOW * np.trapezoid(np.abs(self.flow), self.time),
            "The inflow is negative on average. It is positive into the vessel, unlike the flows "
            "of a run: change its sign.",
        )

    @property
    def flow(self) -> Array:
        """The flow at each of the times."""
        return self.values


class Cycle(NamedTuple):
    """The discretisation of one cycle."""

    time: Array  # at which the equations hold, (step,)
    derivative: Array  # the factor that d/dt applies to each harmonic

    def compute_harmonics(self, value: Waveform | Array | float) -> Array:
        """Compute the Fourier coefficients of a waveform, a constant, or constants (batch, 1)."""
        if isinstance(value, Waveform):
            return fft.rfft(value.at(self.time))
        return value * len(self.time) * np.eye(1, len(self.derivative))[0]


class ScaleGroup(IntEnum):
    """Which factor of `Outlet.scale_parameters` multiplies a parameter."""

    PROXIMAL = 0
    CAPACITANCE = 1
    DISTAL = 2


@dataclass(frozen=True)
class Outlet(ABC):
    """The base class of outlet boundary conditions.

    Attributes:
        bc_type: svZeroDSolver's name of the type.
        field_names: The dataclass field of each of svZeroDSolver's symbols.
        scale_groups: The group of each symbol that is a resistance or a capacitance.
        waveform_symbol: The symbol whose value may be a `Waveform`, or "" if there is none.
    """

    bc_type: ClassVar[str]
    field_names: ClassVar[Mapping[str, str]]
    scale_groups: ClassVar[Mapping[str, ScaleGroup]] = {}
    waveform_symbol: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for symbol, name in self.field_names.items():
            value = getattr(self, name)
            may_vary = symbol == self.waveform_symbol
            if may_vary and isinstance(value, Waveform):
                continue
            alternative = " or a Waveform" if may_vary else ", as it cannot vary in time"
            require(
                isinstance(value, Real) and np.isfinite(float(value)),
                f"{name} is {value!r}; expected one finite number{alternative}.",
            )
            require(
                value >= 0 or is_pressure_symbol(symbol),
                f"{name} is {value}; expected 0 or more, as the outlet would supply energy.",
            )
        resistances = [name for symbol, name in self.field_names.items() if symbol.startswith("R")]
        require(
            not resistances or any(getattr(self, name) for name in resistances),
            f"{' + '.join(resistances)} is 0; expected a positive resistance.",
        )

    @property
    def parameters(self) -> dict[str, float]:
        """The fields that are numbers, by svZeroDSolver's symbols."""
        return {
            symbol: float(value)
            for symbol, value in self._values_by_symbol.items()
            if not isinstance(value, Waveform)
        }

    @property
    def waveform(self) -> Waveform | None:
        """The field that varies in time, if any."""
        value = self._values_by_symbol.get(self.waveform_symbol)
        return value if isinstance(value, Waveform) else None

    @property
    def time_constant(self) -> float:
        """An upper bound on the decay time of the outlet's initial state."""
        return 0.0

    def with_parameters(self, changed: Mapping[str, Any]) -> Self:
        """Return a copy with new values for some `parameters`, which `changed` has by symbol."""
        fields = {self.field_names[symbol]: value for symbol, value in changed.items()}
        return replace(self, **fields)

    def scale_parameters(self, proximal: float, capacitance: float, distal: float) -> Self:
        """Return a copy with the parameters of each `ScaleGroup` multiplied by its factor."""
        factors = (proximal, capacitance, distal)
        values = self._values_by_symbol
        scaled_values = {
            symbol: float(values[symbol] * factors[group])
            for symbol, group in self.scale_groups.items()
        }
        return self.with_parameters(scaled_values)

    def to_svzerod(self, period: float) -> dict[str, Any]:
        """Convert to ``bc_values`` for a cycle of duration `period`."""
        if not self.waveform_symbol:
            return self.parameters
        waveform = self.waveform
        if waveform is None:  # the solver requires times wherever it allows a waveform
            constant = self.parameters[self.waveform_symbol]
            waveform = Waveform(np.array([0, period]), np.full(2, constant))
        return self.parameters | waveform.to_svzerod(self.waveform_symbol)

    def compute_thevenin_equivalent(
        self, cycle: Cycle, changed: Mapping[str, Array]
    ) -> tuple[Array, Array]:
        """Compute the harmonics of Z and E in P = Z Q + E.

        Args:
            cycle: The discretisation.
            changed: New values, (batch,), for some `parameters`. They are not validated.

        Returns:
            Z and E, each broadcastable to (batch, harmonic).
        """
        batched_outlet = copy.copy(self)  # `replace` would reject arrays
        for symbol, values in changed.items():
            object.__setattr__(batched_outlet, self.field_names[symbol], values[:, None])
        return batched_outlet._compute_thevenin(cycle)

    @abstractmethod
    def _compute_thevenin(self, cycle: Cycle) -> tuple[Any, Any]:
        """Return Z and E. Any numeric field may be an array over (batch, 1)."""

    @property
    def _values_by_symbol(self) -> dict[str, Any]:
        return {symbol: getattr(self, name) for symbol, name in self.field_names.items()}


@dataclass(frozen=True)
class RCR(Outlet):
    """A three-element Windkessel outlet, in the runs' units.

    Args:
        proximal: The proximal resistance, svZeroDSolver's Rp.
        capacitance: C.
        distal: The distal resistance, Rd.
        distal_pressure: Pd.
    """

    proximal: float
    capacitance: float
    distal: float
    distal_pressure: float = 0.0

    bc_type = "RCR"
    field_names: ClassVar = {
        "Rp": "proximal",
        "C": "capacitance",
        "Rd": "distal",
        "Pd": "distal_pressure",
    }
    scale_groups: ClassVar = {
        "Rp": ScaleGroup.PROXIMAL,
        "C": ScaleGroup.CAPACITANCE,
        "Rd": ScaleGroup.DISTAL,
    }

    @property
    def values(self) -> tuple[float, ...]:
        """Rp, C, Rd and Pd."""
        return self.proximal, self.capacitance, self.distal, self.distal_pressure

    @property
    def time_constant(self) -> float:
        return self.capacitance * self.distal

    def _compute_thevenin(self, cycle: Cycle) -> tuple[Any, Any]:
        lag = 1 + cycle.derivative * self.capacitance * self.distal
        return self.proximal + self.distal / lag, cycle.compute_harmonics(self.distal_pressure)


@dataclass(frozen=True)
class Resistance(Outlet):
    """An outlet whose pressure is ``distal_pressure + resistance * flow``, in the runs' units.

    Args:
        resistance: svZeroDSolver's R.
        distal_pressure: Pd.
    """

    resistance: float
    distal_pressure: float = 0.0

    bc_type = "RESISTANCE"
    field_names: ClassVar = {"R": "resistance", "Pd": "distal_pressure"}
    scale_groups: ClassVar = {"R": ScaleGroup.DISTAL}

    @property
    def values(self) -> tuple[float, ...]:
        """Rp, C, Rd and Pd of the equivalent RCR outlet."""
        return 0.0, 0.0, self.resistance, self.distal_pressure

    def _compute_thevenin(self, cycle: Cycle) -> tuple[Any, Any]:
        return self.resistance, cycle.compute_harmonics(self.distal_pressure)


@dataclass(frozen=True)
class Coronary(Outlet):
    """An open-loop coronary bed (Kim and others, Ann. Biomed. Eng. 38, 2010), in the runs' units.

    Args:
        arterial: The arterial resistance, svZeroDSolver's Ra1.
        microvascular: The microvascular resistance, Ra2.
        venous: The venous resistance, Rv1.
        arterial_capacitance: Ca.
        myocardial_capacitance: Cc.
        myocardial_pressure: Pim, the intramyocardial pressure that acts on Cc.
        venous_pressure: P_v.
    """

    arterial: float
    microvascular: float
    venous: float
    arterial_capacitance: float
    myocardial_capacitance: float
    myocardial_pressure: Waveform | float
    venous_pressure: float = 0.0

    bc_type = "CORONARY"
    field_names: ClassVar = {
        "Ra1": "arterial",
        "Ra2": "microvascular",
        "Rv1": "venous",
        "Ca": "arterial_capacitance",
        "Cc": "myocardial_capacitance",
        "Pim": "myocardial_pressure",
        "P_v": "venous_pressure",
    }
    scale_groups: ClassVar = {
        "Ra1": ScaleGroup.PROXIMAL,
        "Ra2": ScaleGroup.DISTAL,
        "Rv1": ScaleGroup.DISTAL,
        "Ca": ScaleGroup.CAPACITANCE,
        "Cc": ScaleGroup.CAPACITANCE,
    }
    waveform_symbol = "Pim"

    @property
    def time_constant(self) -> float:
        arterial_time = self.arterial_capacitance * (self.microvascular + self.venous)
        return arterial_time + self.myocardial_capacitance * self.venous

    def _compute_thevenin(self, cycle: Cycle) -> tuple[Any, Any]:
        # First the equivalent of everything downstream of the arterial capacitance.
        admittance_ratio = cycle.derivative * self.myocardial_capacitance * self.venous
        venous_lag = 1 + admittance_ratio
        impedance = self.microvascular + self.venous / venous_lag
        myocardial_source = admittance_ratio * cycle.compute_harmonics(self.myocardial_pressure)
        pressure = (myocardial_source + cycle.compute_harmonics(self.venous_pressure)) / venous_lag
        arterial_lag = 1 + cycle.derivative * self.arterial_capacitance * impedance
        return self.arterial + impedance / arterial_lag, pressure / arterial_lag


@dataclass(frozen=True)
class Pressure(Outlet):
    """An outlet whose pressure is prescribed.

    Args:
        pressure: A number or a `Waveform`, in the runs' unit.
    """

    pressure: Waveform | float

    bc_type = "PRESSURE"
    field_names: ClassVar = {"P": "pressure"}
    waveform_symbol = "P"

    def _compute_thevenin(self, cycle: Cycle) -> tuple[Any, Any]:
        return 0.0, cycle.compute_harmonics(self.pressure)


OUTLET_TYPES: dict[str, type[Outlet]] = {
    outlet_type.bc_type: outlet_type for outlet_type in (RCR, Resistance, Coronary, Pressure)
}


def is_pressure_symbol(symbol: str) -> bool:
    """Test whether svZeroDSolver's `symbol`, such as "Pd", denotes a pressure."""
    return symbol.startswith("P")
