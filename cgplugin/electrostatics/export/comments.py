"""The comments and molecule names of exported files."""

import textwrap
from collections.abc import Sequence

_MAX_NAME_LENGTH = 200  # Tinker reads 240 characters of a line
_NOT_SUPPLIED = "Not supplied: polarizabilities, van der Waals and bonded terms."
_CHARGE_SOURCES = {
    "fitted": "charges fitted by cgplugin to its predicted potential",
    "mbis": "MBIS charges predicted by cgplugin",
}
MULTIPOLE_CAVEAT = (
    "Gas-phase MBIS multipoles predicted by cgplugin, in local frames. Dropped: octupoles, and on "
    f"Z-only and three-fold frames all but the axial part. {_NOT_SUPPLIED}"
)


def format_charge_caveat(method: str) -> str:
    """Return the sentences that say what a file of "fitted" or "mbis" charges holds and omits."""
    return (
        f"Gas-phase {_CHARGE_SOURCES[method]}. Dropped: dipoles, quadrupoles and octupoles. "
        f"{_NOT_SUPPLIED}"
    )


def format_comment(text: str, notes: Sequence[str], prefix: str) -> str:
    """Return `text`, wrapped, and then one line per note, each line starting with `prefix`.

    Notes are not wrapped, since they may contain a SMILES.
    """
    lines = [*textwrap.wrap(text, 90), *(f"Note: {note}" for note in notes)]
    return "".join(f"{prefix}{line}\n" for line in lines)


def sanitize_name(name: str) -> str:
    """Return `name` as one printable line that cannot be read as a record or section delimiter."""
    text = " ".join("".join(c if c.isprintable() else " " for c in name).split())
    return text.replace("@<", "@ <").replace("$$$$", "$$ $$")[:_MAX_NAME_LENGTH]
