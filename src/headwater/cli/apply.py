"""`headwater apply`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from headwater.cli import options as shared
from headwater.cli.console import present
from headwater.core.errors import InputError, listing
from headwater.core.result import Findings


def _picks(text: str) -> list[int | str]:
    if text == "none":
        return []
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,9}|[a-z]+", word) for word in words):
        raise InputError(
            f"--remove is {text!r}; it must be component numbers or labels, such as 0,3 or "
            "eye,muscle, or none."
        )
    return [int(word) if word.isdigit() else word for word in words]


@shared.reads(shared.RECORDING)
def apply(
    reading: shared.Reading,
    model: Annotated[Path, Argument(metavar="MODEL", help="A saved model, such as out/model.hw.")],
    files: shared.Files,
    out: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="What to write; its ending sets the format. With --as views and one more file "
            "than the model has views, .hw saves a model with that view added.",
        ),
    ],
    remove: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="Write the recording without these components, such as 0,3; or those of "
            "EEG with these labels, such as eye,muscle; or none.",
        ),
    ] = None,
    view: Annotated[
        int | None,
        Option(min=0, metavar="N", help="For a multi-view model: which view this one file is."),
    ] = None,
    labels: Annotated[
        str | None,
        Option(metavar="COLUMN|FILE", help="The rows' names, as for separate."),
    ] = None,
    mask: Annotated[
        Path | None,
        Option(metavar="FILE", help="For a NIfTI run that is added as a view: its mask."),
    ] = None,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Write a recording's sources, or with --remove the cleaned recording."""
    from headwater.cli.separate.applying import apply_model

    picks = None if remove is None else _picks(remove)
    result = apply_model(model, files, out, picks, view, reading, force, labels, mask)
    if out.suffix.lower() == ".hw":
        what = f"the model with {files[-1].name} as view {len(files) - 1}"
    elif out.name.lower().endswith((".nii", ".nii.gz")):
        what = "the maps"
    elif result.removed is None:
        what = "the shared response" if reading.join == shared.Joining.views else "the sources"
    elif result.removed:
        noun = "components" if len(result.removed) > 1 else "component"
        what = f"the recording without {noun} {listing(result.removed)}"
    else:
        what = "the recording, with nothing removed"
    findings = Findings(f"{out} holds {what}.", data=result._asdict())
    present(findings, "", result.settings, as_json=json, written=[out])
