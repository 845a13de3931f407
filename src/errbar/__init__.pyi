from . import errors as errors
from . import plots as plots
from . import scores as scores
from .comparison import Comparison as Comparison
from .comparison import compare as compare
from .errors import ErrbarError as ErrbarError
from .estimators import BayesianClassifier as BayesianClassifier
from .estimators import BayesianRegressor as BayesianRegressor
from .estimators import load as load
from .methods.auto import Auto as Auto
from .methods.dropout import Dropout as Dropout
from .methods.ensemble import DeepEnsemble as DeepEnsemble
from .methods.ivon import IVON as IVON
from .methods.laplace import Laplace as Laplace
from .methods.map import MAP as MAP
from .methods.mcmc.hmc import HMC as HMC
from .methods.mcmc.hmc import LinearHMC as LinearHMC
from .methods.mcmc.langevin import Langevin as Langevin
from .methods.pbp import PBP as PBP
from .methods.swag import SWAG as SWAG
from .methods.variational.pvi import PVI as PVI
from .methods.variational.renyi import Renyi as Renyi
from .predictive.base import Predictive as Predictive

__version__: str
