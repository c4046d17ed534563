"""Physical constants (CODATA 2018) and unit parsing. The package uses Å, eV, dalton, fs and K."""

import re

from cgplugin.errors import InputError

BOLTZMANN = 8.617333262e-5  # eV/K
KJ_PER_MOL = 1 / 96.48533212  # eV
KCAL_PER_MOL = 4.184 * KJ_PER_MOL
HARTREE = 27.211386246  # eV
BOHR = 0.529177210903  # Å
COULOMB = HARTREE * BOHR  # V·Å/e
DEBYE = 0.2081943327  # e·Å
NANOMETER = 10.0  # Å
BAR = 1e-25 / 1.602176634e-19  # eV/Å³
MOLAR = 6.02214076e-4  # per Å³
WATER_MOLARITY = 55.3  # mol/L, of pure water at 300 K
ACCELERATION = 9.648533212e-3  # Å/fs² from 1 eV/Å on 1 dalton

PICOSECOND = 1e3  # fs
NANOSECOND = 1e6  # fs
_TIME_UNITS = {"fs": 1.0, "ps": PICOSECOND, "ns": NANOSECOND, "µs": 1e9, "μs": 1e9, "us": 1e9}

_LENGTHS = {"å": 1.0, "a": 1.0, "ang": 1.0, "angstrom": 1.0, "nm": NANOMETER, "bohr": BOHR}
_ENERGIES = {
    "ev": 1.0,
    "kj/mol": KJ_PER_MOL,
    "kcal/mol": KCAL_PER_MOL,
    "hartree": HARTREE,
    "ha": HARTREE,
}
_LAMMPS_STYLES = {"real": "Å,kcal/mol", "metal": "Å,eV", "electron": "bohr,hartree"}


def parse_units(text: str) -> tuple[float, float]:
    """Return the length unit in Å and the energy unit in eV, from "nm,kJ/mol" or a LAMMPS style."""
    words = re.findall(r"[^\s,]+", _LAMMPS_STYLES.get(text.strip().lower(), text).lower())
    lengths = [_LENGTHS[word] for word in words if word in _LENGTHS]
    energies = [_ENERGIES[word] for word in words if word in _ENERGIES]
    if not len(lengths) == len(energies) == len(words) / 2 == 1:
        raise InputError(
            "`units` must be angstrom, nm or bohr with eV, kJ/mol, kcal/mol or hartree, as in "
            f"nm,kJ/mol, or the LAMMPS style real, metal or electron; got {text!r}"
        )
    return lengths[0], energies[0]


def parse_unit_factor(text: str) -> float:
    """Return the factor that converts a unit of length, energy or force to Å and eV.

    `text` is spelled as in trajectory files, such as "nm", "kcal/mol/Ang" or "kJ mol-1 nm-1".
    """
    unit = re.sub(r"\s+(\S+?)-1", r"/\1", re.sub(r"[()]", "", text).strip().lower())
    unit = unit.replace("kilocalorie", "kcal").replace("kilojoule", "kj").replace("mole", "mol")
    factors = _ENERGIES | _LENGTHS
    if unit in factors:
        return factors[unit]
    numerator, _, denominator = unit.rpartition("/")
    if numerator in factors and denominator in _LENGTHS:
        return factors[numerator] / _LENGTHS[denominator]
    raise InputError(f"the unit {text!r} is unknown; specify the file's units with `units`")


def parse_time(text: str) -> float:
    """Convert a positive time with its unit, such as "10ns" or "0.5 ps", to fs."""
    match = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*(\S*)\s*", text.lower())
    if match and not match[2]:
        raise InputError(f"the time {text!r} has no unit; add fs, ps, ns or us, as in {match[1]}ps")
    if not match or match[2] not in _TIME_UNITS or float(match[1]) == 0:
        raise InputError(
            f"{text!r} is not a time; expected a positive number and fs, ps, ns or us, as in 2.5ns"
        )
    return float(match[1]) * _TIME_UNITS[match[2]]


def format_time(femtoseconds: float) -> str:
    """Format a time in the largest unit in which its value is at least 1."""
    unit = next((name for name in ("µs", "ns", "ps") if femtoseconds >= _TIME_UNITS[name]), "fs")
    return f"{femtoseconds / _TIME_UNITS[unit]:.4g} {unit}"


def compute_thermal_energy(temperature: float) -> float:
    """Return kT in eV. Raises unless `temperature` (K) is positive and finite."""
    if not 0 < temperature < float("inf"):
        raise InputError(f"`temperature` must be positive and finite, in kelvin; got {temperature}")
    return BOLTZMANN * temperature
