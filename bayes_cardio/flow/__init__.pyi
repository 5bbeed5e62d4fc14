from .vessel.conditions import RCR as RCR
from .vessel.conditions import Conditions as Conditions
from .vessel.conditions import Inflow as Inflow
from .vessel.conditions import Resistance as Resistance
from .vessel.fitting import condense as condense
from .vessel.model import Vessel as Vessel
