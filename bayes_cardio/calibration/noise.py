"""The noise models, and the candidates that each name in `noise=` stands for."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from bayes_cardio.core.labels import create_unknown_name_error
from bayes_cardio.errors import format_list, require

type NoiseNames = str | Mapping[str, str]  # one of `CANDIDATES`, or one for each output


class NoiseModel(NamedTuple):
    """One output's measurement errors: white noise, and optionally more.

    Attributes:
        distribution: Of the white noise: "normal", "Student-t" or "lognormal".
        kernel: Of a term that is correlated in time: "Matérn 1/2", "Matérn 3/2" or None.
        has_shift: Whether the measurements lag the model by an unknown time.
    """

    distribution: str = "normal"
    kernel: str | None = None
    has_shift: bool = False

    @property
    def is_student(self) -> bool:
        return self.distribution == "Student-t"

    @property
    def is_smooth(self) -> bool:
        return self.kernel == "Matérn 3/2"

    @property
    def log_prior(self) -> float:
        """The log prior odds against normal white noise: each departure costs a factor e."""
        return -sum([self.is_student, bool(self.kernel), self.is_smooth])

    def __str__(self) -> str:
        parts = [f"independent {self.distribution} noise"]
        if self.kernel:
            parts.append(f"errors that are correlated in time ({self.kernel})")
        if self.has_shift:
            parts.append("a shift in time")
        return " plus ".join(parts)


INDEPENDENT = NoiseModel()
STUDENT = NoiseModel("Student-t")
CORRELATED = (NoiseModel(kernel="Matérn 1/2"), NoiseModel(kernel="Matérn 3/2"))

# The evidence selects among a name's candidates. For "auto", these are a curve's.
CANDIDATES = {
    "auto": tuple(
        model._replace(has_shift=has_shift)
        for has_shift in (False, True)
        for model in (INDEPENDENT, STUDENT, *CORRELATED)
    ),
    "independent": (INDEPENDENT,),
    "correlated": CORRELATED,
    "student": (STUDENT,),
    "lognormal": (NoiseModel("lognormal"),),
}


def check_noise_names(noise: Any) -> None:
    """Reject the argument `noise` unless it is one of `CANDIDATES`, or a dict of them."""
    for name in noise.values() if isinstance(noise, Mapping) else [noise]:
        require(
            isinstance(name, str) and name in CANDIDATES,
            f"noise must be one of {format_list(CANDIDATES)}, or a dict of them by output; got "
            f"{name!r:.60}.",
        )


def split_noise_names(noise: NoiseNames, outputs: Iterable[str]) -> dict[str, str]:
    """Return the name of the noise model of each of `outputs`. A dict's default is "auto"."""
    if isinstance(noise, str):
        return dict.fromkeys(outputs, noise)
    names = dict.fromkeys(outputs, "auto")
    for output, name in noise.items():
        if str(output) not in names:
            raise create_unknown_name_error(output, list(names), "observed output")
        names[str(output)] = name
    return names
