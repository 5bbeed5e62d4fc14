from . import ap as ap
from . import vessel as vessel
from .publishing import Section as Section
from .publishing import publish as publish
