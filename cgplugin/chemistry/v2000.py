"""Rewriting of a V2000 record in the standard columns, which RDKit's reader requires."""

import re
from itertools import takewhile

_COORDINATE = r"\s*([-+]?\d*\.\d+(?:[eE][-+]?\d+)?)"
ATOM_PATTERN = re.compile(3 * _COORDINATE + r"\s+([A-Za-z*]\S*)(.*)")
END_PATTERN = re.compile(r"^ *M\s+END.*\n?", re.MULTILINE)
_PROPERTY_PATTERN = re.compile(r"\s*M\s+(CHG|RAD|ISO)(.*)")


def normalize_record(text: str) -> str:
    """Return the record without blank lines, with a version tag, aligned fields and M  END.

    Raise `ValueError` or `IndexError` if the atoms and bonds do not match the counts line.
    """
    *header, body = END_PATTERN.split(text, maxsplit=1)[0].split("\n", 3)
    counts, *lines = takewhile(lambda line: line[0] != ">", filter(str.strip, body.split("\n")))
    if "V3000" in counts.upper():
        return "\n".join([*header, "  0  0  0  0  0  0  0  0  0  0999 V3000", *lines, "M  END\n"])
    atom_count, bond_count = _split_integers(counts, 2)[:2]
    output = [*header, f"{atom_count:3}{bond_count:3}  0  0  0  0  0  0  0  0999 V2000"]
    for index in range(atom_count):
        if not (match := ATOM_PATTERN.match(lines[index])):
            raise ValueError(f"expected x, y, z and an element, got {lines[index]!r}")
        coordinates = "".join(f"{float(value):10.4f}" for value in match.groups()[:3])
        isotope, charge = map(int, [*match[5].split(), "0", "0"][:2])
        output.append(f"{coordinates} {match[4].capitalize():3}{isotope:2}{charge:3}")
    for index in range(atom_count, atom_count + bond_count):
        first, second, order, stereo = [*_split_integers(lines[index], 3), 0][:4]
        output.append(f"{first:3}{second:3}{order:3}{stereo:3}")
    for line in lines[atom_count + bond_count :]:
        if match := _PROPERTY_PATTERN.match(line):
            count, *values = match[2].split()
            output.append(f"M  {match[1]}{count:>3}" + "".join(value.rjust(4) for value in values))
        else:
            output.append(line)
    return "\n".join([*output, "M  END\n"])


def _split_integers(line: str, count: int) -> list[int]:
    """Return at least `count` leading integers, from fields of three columns or else from words."""
    if match := re.match(rf"(?:  \d| \d\d|\d\d\d){{{count},}}(?!\d)", line):
        return [int(match[0][start : start + 3]) for start in range(0, match.end(), 3)]
    values = [int(word) for word in takewhile(str.isdecimal, line.split())]
    if len(values) < count:
        raise ValueError(f"expected {count} integers, got {line!r}")
    return values
