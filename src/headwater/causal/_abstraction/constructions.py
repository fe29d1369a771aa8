"""Macro models that are exact by construction (Rubenstein, Weichwald et al., 2017)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy.linalg
from scipy import sparse

from headwater.causal._abstraction.contraction import check_contraction
from headwater.causal._scm import syntax
from headwater.causal._scm.geometry import TOLERANCE
from headwater.causal._scm.interventions import Family, NonlinearFamily
from headwater.causal._scm.laws import law_node
from headwater.causal._scm.linear import LinearSystem
from headwater.causal._scm.sem import SEM, renamed
from headwater.causal._scm.structure import CONSTANTS
from headwater.causal._scm.syntax import Node
from headwater.causal._scm.transformation import Transformation, rules_of
from headwater.causal.measurements import fresh
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, suggestion

_MOST_DYNAMICS = 3000


def _known(model: SEM, names: Iterable[str]) -> list[str]:
    for key in (names := [names] if isinstance(names, str) else list(names)):
        if key not in model._equations:
            raise InputError(
                f"There is no variable {key!r}." + suggestion(str(key), model.variables)
            )
    return names


def _as_allowed(image: Family, serial: int) -> Family:
    """The same set of interventions, with no more parameters than it needs."""
    used = np.flatnonzero(image.slope.any(axis=0))
    rank = np.linalg.matrix_rank(image.slope) if len(used) else 0
    if rank < len(used) and np.isfinite(image.bounds[used]).any():
        if ((image.slope != 0).sum(axis=0) > 1).any():
            raise InputError(
                "A bounded family's image is not a box. Give each group its own parameters."
            )
        rows = np.flatnonzero(image.slope.any(axis=1))
        ends = [
            np.sort(row[row != 0, None] * image.bounds[row != 0]).sum(axis=0)
            for row in image.slope[rows]
        ]
        names = tuple(f"{image.targets[k]}_{serial}" for k in rows)
        return replace(
            image,
            slope=np.eye(len(image.targets))[:, rows],
            parameters=names,
            bounds=np.array(ends),
        )
    if rank < len(used):
        used = np.sort(scipy.linalg.qr(image.slope, mode="r", pivoting=True)[1][:rank])
    slope, names = image.slope[:, used], tuple(image.parameters[k] for k in used)
    if rank == len(image.targets) and not np.isfinite(image.bounds[used]).any():
        image, slope = replace(image, offset=0 * image.offset), np.eye(rank)
    return replace(image, slope=slope, parameters=names, bounds=image.bounds[used])


def _assemble(
    model: SEM,
    source: Mapping[str, Mapping[str, Node]],
    tau: Mapping[str, Node],
    images: Sequence[Family],
) -> Transformation:
    allowed = [_as_allowed(image, k) for k, image in enumerate(images)]
    macro = SEM(
        source["equations"], source["noise"], allowed, definitions=source.get("definitions")
    )
    return Transformation(model, macro, tau, rules_of(model._allowed, images))  # type: ignore[arg-type]


def relabel(model: SEM, names: Mapping[str, str]) -> Transformation:
    """The same model with variables renamed or permuted.

    Parameters
    ----------
    model : SEM
    names : mapping
        Old names to new ones. Other variables keep theirs.

    Returns
    -------
    Transformation
    """
    new = {key: key for key in model.variables} | {key: names[key] for key in _known(model, names)}
    if len(set(new.values())) < len(new):
        raise InputError("Two variables would get the same name. Give each its own.")
    # A variable that takes a constant's name must not capture that constant's uses.
    captured = (CONSTANTS.keys() & new.values()) - model._structure.nodes.keys()
    constants = {key: syntax.number(CONSTANTS[key]) for key in captured}
    source = {
        s: {
            new.get(k, k): renamed(syntax.substitute(n, constants), names) for k, n in nodes.items()
        }
        for s, nodes in model._source.items()
    }
    images = [replace(f, targets=tuple(new[t] for t in f.targets)) for f in model._allowed]
    images = [image.restricted(sorted(image.targets)) for image in images]
    return _assemble(model, source, {new[key]: syntax.name(key) for key in new}, images)


def compose(first: Transformation, second: Transformation) -> Transformation:
    """From `first`'s micro model to `second`'s macro model, by way of the one that they share.

    Parameters
    ----------
    first, second : Transformation
        `second.micro` must be `first.macro`.

    Returns
    -------
    Transformation
    """
    if first.macro is not second.micro:
        raise InputError("The second transformation must start from the first one's macro model.")
    tau = {key: syntax.substitute(node, first._readout) for key, node in second._readout.items()}
    rules = None
    if first._rules is not None and second._rules is not None:
        middle = [first._image(family) for family in first._items()]
        if not any(isinstance(image, NonlinearFamily) for image in middle):
            rules = rules_of(first._items(), [second._image(image) for image in middle])
    return Transformation(first.micro, second.macro, tau, rules)  # type: ignore[arg-type]


def direct_effects(
    model: SEM, system: LinearSystem, names: Sequence[str], weights: Array | None = None
) -> tuple[Array, Array, Array, list[str]]:
    """The equations of `names`, or weighted sums of them, in terms of `names` and noise alone."""
    inputs, rows = model._structure.inputs, [system.index[key] for key in names]
    system.check_cycles(names, "marginalisation")
    readout, shift = system.effects[rows], system.constants[rows]
    if weights is not None:
        summed, size = (sparse.csr_array(weights) @ x for x in (readout, abs(readout)))
        readout, shift = summed.multiply(abs(summed) > 1e-13 * size), weights @ shift
    found = system.respond(readout, shift, [*names, *inputs])
    return found.gain[:, : len(names)], found.gain[:, len(names) :], found.mean, inputs


def _linear_source(
    model: SEM,
    names: Sequence[str],
    effects: Array,
    loadings: Array,
    shift: Array,
    inputs: Sequence[str],
) -> dict[str, dict[str, Node]]:
    """Equations free of self-loops where possible, each with one noise that is a sum of the old."""
    structure, own = model._structure, 1 - np.diag(effects)
    own = np.where(np.abs(own) > 1e-6, own, 1.0)
    effects = (effects - np.diag(1 - own)) / own[:, None]
    effects[np.diag_indices(len(own))] *= own == 1
    used = structure.ancestors(
        [key for key, column in zip(inputs, loadings.T, strict=True) if column.any()]
    )
    taken = {*names, *structure.nodes}
    old: dict[str, str] = {}

    for key in structure.nodes:
        if key in used:  # laws that were written inline need names, as do those that would clash
            old[key] = (
                key
                if key in model._source["noise"] and key not in names
                else fresh(f"E_{len(old)}", taken)
            )
    written = {k: model._source["noise"].get(k) or law_node(structure.nodes[k].value) for k in old}
    inner = {key for k in old if k in model._source["noise"] for key in structure.parents[k]}
    noise = {
        old[k]: renamed(n, old)
        for k, n in written.items()
        if k in model._source["noise"] or k not in inner
    }
    equations = {}
    for key, row, load, constant in zip(
        names, effects.tolist(), loadings / own[:, None], (shift / own).tolist(), strict=True
    ):
        terms = [(old[inputs[k]], float(load[k])) for k in np.flatnonzero(load).tolist()]
        if len(terms) > 1:
            noise[total := fresh(f"E_{key}", taken)] = syntax.weighted_sum(terms)
            terms = [(total, 1.0)]
        equations[key] = syntax.weighted_sum([*zip(names, row, strict=True), *terms], constant)
    return {"noise": noise, "equations": equations}


def marginalise(model: SEM, keep: Iterable[str]) -> Transformation:
    """The model of the variables `keep` alone.

    Each other variable must either affect none of them, or never be intervened on. A dropped
    common cause leaves its effects with dependent noise. In a model that is not linear, dropped
    causes live on as definitions.

    Parameters
    ----------
    model : SEM
    keep : iterable of str

    Returns
    -------
    Transformation
    """
    kept, structure = list(dict.fromkeys(_known(model, keep))), model._structure
    causes = structure.ancestors(kept)
    for family in model._allowed:
        if blocked := [t for t in family.targets if t in causes and t not in kept]:
            raise InputError(
                f"{listing(blocked)} cannot be dropped: {model._label(family)} sets it, and it "
                "affects the variables kept. Keep it too, or do not allow that intervention."
            )
    source: dict[str, dict[str, Node]]
    if system := LinearSystem.of(structure, kept, ignore_noise=True):
        source = _linear_source(model, kept, *direct_effects(model, system, kept))
    else:
        inner = model._source["definitions"] | model._equations
        source = {
            "noise": {key: node for key, node in model._source["noise"].items() if key in causes},
            "definitions": {k: node for k, node in inner.items() if k in causes and k not in kept},
            "equations": {key: model._equations[key] for key in kept},
        }
    images = [f.restricted([t for t in f.targets if t in causes]) for f in model._allowed]
    return _assemble(model, source, {key: syntax.name(key) for key in kept}, images)


def linear_system(model: SEM, what: str) -> LinearSystem:
    if system := LinearSystem.of(model._structure, model.variables, ignore_noise=True):
        return system
    nonlinear = [
        k
        for k, form in model._structure.forms.items()
        if not form and k not in model._structure.exogenous
    ]
    raise InputError(f"{what} needs linear equations, and those of {listing(nonlinear)} are not.")


def average(model: SEM, groups: Mapping[str, Sequence[str]]) -> Transformation:
    """The model of group means.

    The model must be linear, every member of a group must have the same total effect on each
    group, and interventions must set whole groups. There may be any number of layers, or cycles.

    Parameters
    ----------
    model : SEM
    groups : mapping
        Each macro variable to its micro variables.

    Returns
    -------
    Transformation
    """
    system, titles = linear_system(model, "Averaging"), list(groups)
    members = [_known(model, groups[title]) for title in titles]
    names = [key for group in members for key in group]
    if not all(members) or sorted(names) != sorted(model.variables):
        odd = [key for key in model.variables if names.count(key) != 1] or ["an empty group"]
        raise InputError(
            f"Each variable must be in exactly one group: see {listing(odd)}. Marginalise "
            "others first."
        )
    owner = np.repeat(np.arange(len(titles)), list(map(len, members)))
    weights = (owner == np.arange(len(titles))[:, None]) / np.bincount(owner)[:, None]
    effects, loadings, shift, inputs = direct_effects(model, system, names, weights)
    for (h, target), (g, title) in ((a, b) for a in enumerate(titles) for b in enumerate(titles)):
        sums = effects[h, owner == g] * len(members[h])
        if np.ptp(sums) > TOLERANCE * np.abs(sums).max():
            low, high = members[g][sums.argmin()], members[g][sums.argmax()]
            raise InputError(
                f"The members of {title} must have equal total effects on {target}, but {low} has "
                f"{sums.min():.10g} and {high} has {sums.max():.10g}: {np.ptp(sums):.3g} "
                "apart. Split the group."
            )
    images, place = [], {key: k for k, key in enumerate(names)}
    for family in model._allowed:
        block = weights[:, [place[t] for t in family.targets]]
        share = block.sum(axis=1)
        if (partial := np.flatnonzero((share > 0) & (share < 1 - 1e-9))).size:
            raise InputError(
                f"{model._label(family)} sets {share[partial[0]]:.0%} of the group "
                f"{titles[partial[0]]}, and must set all of it or none."
            )
        whole = replace(
            family, targets=tuple(titles), offset=block @ family.offset, slope=block @ family.slope
        )
        images.append(whole.restricted(sorted(titles[k] for k in np.flatnonzero(share))))
    source = _linear_source(model, titles, effects @ (weights > 0).T, loadings, shift, inputs)
    tau = {
        t: syntax.weighted_sum((k, 1 / len(group)) for k in group)
        for t, group in zip(titles, members, strict=True)
    }
    return _assemble(model, source, tau, images)


def equilibrium(dynamics: SEM) -> Transformation:
    """Where dynamics settle: the equations are read as updates, x ← f(x, noise).

    The noise is the same at every step, and an intervention holds its targets for all time.

    Parameters
    ----------
    dynamics : SEM
        Linear updates must be stable, and others provably contracting, in the variables that each
        allowed intervention leaves free.

    Returns
    -------
    Transformation
        Its micro model stands for the limit of the process. Its macro model is x = f(x, noise),
        which in the linear case is rewritten without self-loops.
    """
    names = list(dynamics.variables)
    if len(names) > _MOST_DYNAMICS:
        raise InputError(
            f"There are {len(names):,} variables; stability is checked for at most "
            f"{_MOST_DYNAMICS:,}. Marginalise first."
        )
    tau = {key: syntax.name(key) for key in names}
    if not (system := LinearSystem.of(dynamics._structure, names, ignore_noise=True)):
        check_contraction(dynamics)
        return _assemble(dynamics, dynamics._source, tau, dynamics._allowed)
    effects, loadings, shift, inputs = direct_effects(dynamics, system, names)
    for family in {family.targets: family for family in dynamics._allowed}.values():
        free = ~np.isin(names, family.targets)
        radius = np.abs(np.linalg.eigvals(effects[np.ix_(free, free)])).max(initial=0.0)
        if radius >= 1 - TOLERANCE:
            raise InputError(
                f"Under {dynamics._label(family)} the dynamics do not settle: the block of "
                f"{listing(np.array(names)[free])} has spectral radius {radius:.6g}, and it "
                "must be "
                "below 1. Damp the dynamics, or do not allow that intervention."
            )
    source = _linear_source(dynamics, names, effects, loadings, shift, inputs)
    return _assemble(dynamics, source, tau, dynamics._allowed)
