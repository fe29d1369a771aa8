"""The words that explain a verdict on a source of sound in a room."""

from headwater.trust._checks.sound import Heard
from headwater.trust._result import Cause, Purity

CLEAR = (
    "It stays in one place, its bands come and go together, and little of the others is heard in "
    "its pauses. That is evidence, not proof, that it is one source.",
    "Listen to it.",
)
_SWAPPED, _SHIFTED = 0.08, 0.015  # of a source's power; a squared sine


def in_a_room(k: int, heard: Heard, failed: set[str], purity: Purity) -> tuple[Cause, str, str]:
    """The first cause that applies, of those that would explain the later ones too."""
    if purity.noise > purity.other_sources:
        return (
            "noise",
            f"About {purity.noise:.0%} of it is steady noise, which all the sources share.",
            "Reduce the noise, or move the microphones nearer to the sources.",
        )
    if "movement" in failed or (failed == {"purity"} and heard.movement > _SHIFTED):
        return (
            "changing mixing",
            f"Component {heard.moved.argmax()} comes from one direction early in the recording, "
            "and from another later. Fixed filters cannot follow that, so it leaks into the rest.",
            "Cut the recording where the source or the microphones moved, and separate each part.",
        )
    if "unexplained" in failed:
        return (
            "blend",
            f"The sources leave {heard.missing:.0%} of the sound unexplained, and it is not steady "
            "noise. A further source is probably spread over them.",
            "Fit more components, or let their number be estimated.",
        )
    if "crowding" in failed:
        count = len(heard.leak)
        return (
            "blend",
            f"There seem to be more sources than the {count} microphones, or strong noise or "
            "echoes that act as one. Filters cannot cancel it, so it is spread over the others.",
            f"Add a microphone, or fit {count + 1} components, which masks then separate.",
        )
    if "dependent partners" in failed:
        return (
            "dependence",
            f"It rises and falls with component {heard.together[k].argmax()}. Either they are one "
            "talker split in two, or each holds much of the other.",
            "Fit fewer components. If the number is right, record for longer.",
        )
    if heard.masked:
        return (
            "blend",
            f"About {purity.other_sources:.0%} of it is wrong, where others sounded with it.",
            "Use at least as many microphones as there are sources.",
        )
    if heard.swapped[k] > _SWAPPED:
        return (
            "blend",
            f"Bands that hold {heard.swapped[k]:.0%} of it come and go with another source, so "
            "they may have been swapped between the two.",
            "Record for longer, or with more microphones.",
        )
    return (
        "blend",
        f"About {purity.other_sources:.0%} of it comes from other sources and their echoes.",
        "Record for longer, add microphones, or move them nearer to the sources.",
    )
