"""The built-in optimizers, schedulers and combinators. They register like any other plugin."""

from tramlab import hookimpl

from .auto import Auto
from .combinators import Handoff, Mix
from .curves import Curves
from .eigen_adam import EigenAdam
from .elementwise import SGD, Adam, AdamW, Lion, RAdam
from .gauss_newton import GaussNewton
from .kfac import KFAC
from .lbfgs import LBFGS
from .multinomial import Multinomial
from .newton import IRLS, LinearStart
from .schedulers import Constant, Cosine, OneCycle, Plateau
from .wrapped import SOAP, Muon, ScheduleFree, Sophia


@hookimpl
def tramlab_optimizers() -> dict[str, type]:
    """Return the built-in recipe classes, keyed by their names in the text form."""
    return {
        "auto": Auto,
        "adam": Adam,
        "adamw": AdamW,
        "radam": RAdam,
        "eigen_adam": EigenAdam,
        "lion": Lion,
        "sgd": SGD,
        "sophia": Sophia,
        "muon": Muon,
        "soap": SOAP,
        "schedule_free": ScheduleFree,
        "kfac": KFAC,
        "gauss_newton": GaussNewton,
        "lbfgs": LBFGS,
        "irls": IRLS,
        "linear_start": LinearStart,
        "curves": Curves,
        "multinomial": Multinomial,
        "mix": Mix,
        "handoff": Handoff,
    }


@hookimpl
def tramlab_schedulers() -> dict[str, type]:
    """Return the built-in scheduler classes, keyed by their names in the text form."""
    return {"constant": Constant, "onecycle": OneCycle, "cosine": Cosine, "plateau": Plateau}
