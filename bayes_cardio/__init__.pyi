from . import ap as ap
from . import datasets as datasets
from . import flow as flow
from . import report as report
from . import tables as tables
from .errors import BayesCardioError as BayesCardioError
from .errors import BayesCardioWarning as BayesCardioWarning
