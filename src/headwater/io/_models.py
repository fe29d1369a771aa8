"""`hw.save` and `hw.load`. The format is set out in docs/model-format.md."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

import headwater.generate as generate
from headwater.core.errors import InputError, listing
from headwater.core.result import Plain
from headwater.core.storage.archive import DAMAGE, read_arrays, read_document, write_archive
from headwater.core.validation import MAX_CHANNELS
from headwater.core.version import __version__
from headwater.separate.contract import Estimator, State
from headwater.separate.registry import METHODS
from headwater.trust import AutoICA

FORMAT = "headwater-model"
VERSION = 1
_METHODS = {method.class_name: method for method in METHODS}
_KINDS = (*_METHODS, "AutoICA", *generate.__all__)

# The one migration. Files of version 1 may lack these keys of "fitted", which mean what they did
# before they were saved. A model reads only the keys of its own kind.
_DEFAULTS: Plain = {
    "_spatial_filters": [],  # the EEG reference and projectors are unknown
    "_rows": 0,  # linear models: the number of rows fitted is unknown
    "_row_labels": "",  # the rows had no names, or the file does not say where they were
    "_learned": False,  # flows: the channels are reduced linearly
    "_noisy": False,  # post-nonlinear ICA: every channel's direction has a learned density
    # Auxiliary and temporal ICA: the data are not counts.
    "window_": 0,
    "lag_": 0,
    "control_gain_": 0.0,
    "_wiener_steps": 0,  # convolutive ICA: with too few microphones, masks alone separate
    "_edged_skews": [],  # VAE
    # Views: all share every source, have none of their own, and are tables.
    "n_private_": None,
    "sharing_": None,
    "_shared": None,
    "_canonical": False,
    "_penalties": None,
    "_voxels": [],  # none were read from NIfTI
}


def _estimator(kind: str) -> Any:
    """Only the class that is needed is imported."""
    if kind in generate.__all__:
        return getattr(generate, kind)
    return AutoICA if kind == "AutoICA" else _METHODS[kind].estimator


class _NewerFileError(InputError):
    pass


def _plain(value: Any) -> Any:
    """A value as JSON holds it. Neither a random generator's state nor a function is kept."""
    if isinstance(value, Generator | np.random.RandomState):
        return None
    if callable(value):
        return "a function, which was not saved"
    if isinstance(value, tuple | list | range):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _described(model: Estimator) -> tuple[Plain, Mapping[str, Any]]:
    state = model.state()
    document = {
        "estimator": type(model).__name__,
        "parameters": {name: _plain(value) for name, value in model.get_params().items()},
        "fitted": {name: _plain(value) for name, value in state.values.items()},
    }
    if state.chosen is None:
        return document | {"channel_names": state.names}, state.arrays
    chosen, arrays = _described(state.chosen)
    return document | {"chosen": chosen}, arrays


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted Headwater model to one file, by convention `*.hw`.

    An existing file is replaced only once the new one is complete.

    Parameters
    ----------
    model
        Any of Headwater's estimators, fitted.
    path : str or path
    """
    kind = type(model).__name__
    if kind not in _KINDS or _estimator(kind) is not type(model):
        raise InputError(
            f"hw.save(model, path) stores {listing(_KINDS)} models, and was given a {kind}."
        )
    if not model.__sklearn_is_fitted__():
        raise InputError(f"This {kind} is not fitted, so there is nothing to save. Call fit first.")
    header = {"format": FORMAT, "version": VERSION, "written_by": f"headwater {__version__}"}
    document, arrays = _described(model)
    write_archive(Path(path), header | document, arrays)


def _check_header(document: Any, path: Path) -> None:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError("it is some other kind of archive")
    version = document["version"]
    kind = document.get("estimator")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"its format version is {version!r}")
    if version > VERSION or kind not in _KINDS:
        raise _NewerFileError(
            f"{path} holds a model of kind {kind!r} in format version {version}, from a newer "
            f"Headwater. This one ({__version__}) reads {listing(_KINDS)} up to version "
            f"{VERSION}. Upgrade Headwater to open it."
        )


def _migrated(fitted: Plain) -> Plain:
    defaults = dict(_DEFAULTS)
    if "_widths" in fitted:
        views = range(len(fitted["_widths"]))
        defaults["shared_by_"] = [
            [True] * min(fitted["n_components_"], MAX_CHANNELS) for _ in views
        ]
        defaults["_images"] = [[] for _ in views]
    return defaults | fitted


def _restore(document: Plain, arrays: Mapping[str, Any]) -> Any:
    model = _estimator(document["estimator"])(**document["parameters"])
    fitted = _migrated(document["fitted"])
    if "chosen" in document:
        model.restore(State(fitted, chosen=_restore(document["chosen"], arrays)))
    else:
        model.restore(State(fitted, arrays, document["channel_names"]))
    return model


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that `save` or `headwater separate` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    The fitted estimator
    """
    path = Path(path)
    with path.open("rb") as handle:
        try:
            with zipfile.ZipFile(handle) as archive:
                document = read_document(archive)
                _check_header(document, path)
                return _restore(document, read_arrays(archive))
        except _NewerFileError:
            raise
        except (*DAMAGE, TypeError, AttributeError, OSError) as error:
            cause = f"missing: {error.args[0]}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{path} is damaged or is not a Headwater model ({cause}). "
                "Restore it from a copy, or fit and save the model again."
            ) from None
