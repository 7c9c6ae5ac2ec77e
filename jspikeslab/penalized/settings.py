"""The validated keyword arguments of a penalised fit."""

from dataclasses import dataclass

from ..core.validation import validate_choice, validate_integer, validate_real
from .completion import MIN_DRAWS
from .criterion import CRITERIA

MAX_DRAWS = 100_000


@dataclass(frozen=True)
class PenalizedSettings:
    """The arguments of `fit_penalized` that are common to all data sets of a batch."""

    penalty: str
    tuning: str
    criterion: str | None
    lam: float | None
    missing: str
    se: str
    num_draws: int

    def __post_init__(self) -> None:
        validate_choice("penalty", self.penalty, ("scad", "alasso"))
        validate_choice("tuning", self.tuning, ("likelihood", "icq", "re"))
        validate_choice("missing", self.missing, ("mar", "mnar"))
        validate_choice("se", self.se, ("corrected", "sandwich"))
        validate_integer("num_draws", self.num_draws, MIN_DRAWS, MAX_DRAWS)
        if self.criterion is not None:
            validate_choice("criterion", self.criterion, CRITERIA)
            if self.tuning == "re":
                raise ValueError(
                    "criterion and tuning='re' are mutually exclusive, got "
                    f"criterion={self.criterion!r}. Omit one."
                )
        if self.lam is not None:
            validate_real("lam", self.lam, "in [0, 1e50]", lambda value: 0 <= value <= 1e50)
            if self.tuning != "likelihood" or self.criterion is not None:
                raise ValueError(
                    f"lam is mutually exclusive with tuning and criterion, got lam={self.lam!r}, "
                    f"tuning={self.tuning!r} and criterion={self.criterion!r}. Omit lam, or omit "
                    "tuning and criterion."
                )

    @property
    def tuning_rule(self) -> str | None:
        """The rule that selects lambda, or None if `lam` is given."""
        return self.tuning if self.lam is None else None

    @property
    def pilot_requirement(self) -> str | None:
        """The setting, if any, that requires an unpenalised estimate even with complete data."""
        if self.lam == 0:
            return "lam=0"
        if self.penalty == "alasso":
            return "The adaptive lasso"
        return "tuning='re'" if self.tuning == "re" else None
