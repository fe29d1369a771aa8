"""The audit's policy: how large an effect must be to matter."""

from dataclasses import dataclass, fields

from headwater.core.errors import InputError
from headwater.core.validation import check_positive

_IN_NATS = ("dependence", "misfit", "contrast", "pair_contrast")  # the rest lie from 0 to 1


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """The limits that a component must meet. Pass it to `hw.audit` to change them.

    These are effect sizes, and so a matter of policy. What chance alone can do is measured on the
    data, at the level `alpha`.

    Parameters
    ----------
    purity : float
        The least correlation with one true source. A component is supported if the lower limit on
        its purity reaches this, and plausible if only the estimate does.
    stability : float
        The least estimated correlation with what unlimited data would give.
    leakage : float
        The largest share of a component that refits may take from one other.
    persistence : float
        The least correlation that a component keeps, once what the others explain of it in each
        quarter of the rows is taken out. It falls if the mixing changes.
    concentration : float
        The largest share of a component's energy in one thirty-second of the rows.
    dependence : float
        The most nats that two components may share.
    predictability : float
        The largest share of a component's ranks that squares and products of the others explain.
    delay : float
        The largest share of a component that delayed copies of the others explain.
    misfit : float
        For a restricted nonlinear model, the most nats that a flow may find for each component.
    contrast, pair_contrast : float
        For IMA and the VAE, the largest IMA contrast: on average over pairs, and of any one pair.
    corners : float
        For those too, the least share of its expected rows that a pair's emptiest corner holds.
    reconstruction : float
        The largest share of the variance that an autoencoder with one active unit may miss.
    sharing : float
        The least held-out correlation of a component between views.
    alpha : float
        How often chance alone may fail one check on some component or pair.

    Examples
    --------
    >>> import headwater as hw
    >>> X = hw.datasets.linear(d=3, random_state=0).observed
    >>> strict = hw.Criteria(stability=0.999999)
    >>> hw.audit(hw.ICA(random_state=0).fit(X), X, criteria=strict).verdicts
    ['ambiguous', 'ambiguous', 'ambiguous']
    """

    purity: float = 0.9
    stability: float = 0.93
    leakage: float = 0.05
    persistence: float = 0.9
    concentration: float = 0.7
    dependence: float = 0.02
    predictability: float = 0.04
    delay: float = 0.08
    misfit: float = 0.008
    contrast: float = 0.01
    pair_contrast: float = 0.03
    corners: float = 0.25
    reconstruction: float = 0.02
    sharing: float = 0.05
    alpha: float = 0.05

    def __post_init__(self) -> None:
        for field in fields(self):
            value = check_positive(field.name, getattr(self, field.name), or_zero=True)
            if value > 1 and field.name not in _IN_NATS:
                raise InputError(f"{field.name} is {value:g}; it must lie between 0 and 1.")
            object.__setattr__(self, field.name, value)
        if not 0 < self.alpha <= 0.5:
            raise InputError(f"alpha is {self.alpha:g}; it must be above 0 and at most 0.5.")
