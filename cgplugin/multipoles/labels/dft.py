"""MBIS multipoles and the electrostatic potential of one structure, at PBE0/def2-TZVP in PySCF."""

from typing import Any

import numpy as np
from pyscf import dft, gto, lib

from cgplugin.errors import UnstableError
from cgplugin.multipoles.labels import mbis
from cgplugin.units import BOHR, HARTREE

FUNCTIONAL, BASIS = "PBE0", "def2-TZVP"
_SCF_GRID_LEVEL, _PARTITION_GRID_LEVEL = 1, 2
_BLOCK_SIZE = 256  # grid points


def compute_labels(
    numbers: np.ndarray, positions: np.ndarray, charge: int, points: np.ndarray, megabytes: float
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the atomic moments of orders 0 to 3 in e·Åⁿ, and the potential at `points` in volts.

    `positions` (N, 3) and `points` (P, 3) are in Å. `megabytes` is PySCF's memory budget.
    """
    molecule, density = solve_ground_state(numbers, positions, charge, megabytes)
    grid, orbitals = _build_grid(molecule, _PARTITION_GRID_LEVEL), _factorize_density(density)
    grid_density = [
        np.square(molecule.eval_gto("GTOval", block) @ orbitals).sum(axis=1)
        for block in _split_blocks(grid.coords, 8 * _BLOCK_SIZE)
    ]
    electrons = grid.weights * np.concatenate(grid_density)
    moments = mbis.partition_density(numbers, molecule.atom_coords(), grid.coords, electrons)
    moments = [moment * BOHR**order for order, moment in enumerate(moments)]
    return moments, HARTREE * compute_potential(molecule, density, points / BOHR)


def solve_ground_state(
    numbers: np.ndarray, positions: np.ndarray, charge: int, megabytes: float
) -> tuple[gto.Mole, np.ndarray]:
    """Return PySCF's molecule and its converged density matrix, for `positions` (N, 3) in Å."""
    molecule = gto.M(
        atom=list(zip(numbers.tolist(), positions / BOHR, strict=True)),
        unit="bohr",
        charge=charge,
        basis=BASIS,
        verbose=0,
        max_memory=megabytes,
    )
    solver = dft.RKS(molecule, xc=FUNCTIONAL).density_fit()
    solver.grids = _build_grid(molecule, _SCF_GRID_LEVEL)
    solver.chkfile, solver.conv_check = None, False
    solver.conv_tol, solver.conv_tol_grad = 1e-4, 3e-4  # the second binds: charges to 1e-4 e
    basis_size = molecule.nao_nr()
    # There are about three fitting functions per basis function, and both precisions are kept.
    if (24 * basis_size**3 + 16 * basis_size * len(solver.grids.weights)) / 1e6 < 0.8 * megabytes:
        solver.get_veff = _InMemoryPotential(solver)
    try:
        solver.kernel()
    finally:  # PySCF leaves its temporary files to the garbage collector, which warns
        files = getattr(solver, "_chkfile", None), solver.with_df._cderi_to_save
        for file in filter(None, files):
            file.close()
    if not solver.converged:
        raise UnstableError("the SCF did not converge; check the geometry and the charge")
    return molecule, np.asarray(solver.make_rdm1())


def compute_potential(molecule: gto.Mole, density: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the potential of the nuclei and electrons at `points` (P, 3), all in atomic units."""
    distances = np.linalg.norm(points[:, None] - molecule.atom_coords(), axis=-1)
    electronic = [
        np.einsum("pij,ij->p", molecule.intor("int1e_grids", grids=block, hermi=1), density)
        for block in _split_blocks(points, _BLOCK_SIZE)
    ]
    return (molecule.atom_charges() / distances).sum(axis=1) - np.concatenate(electronic)


class _InMemoryPotential:
    """Computes the Kohn-Sham potential from float32 arrays that are cached between iterations.

    PySCF's implementation spends most of its time evaluating the basis on the grid again.
    """

    def __init__(self, solver: Any) -> None:
        self.fitting, self.weights = solver.with_df, solver.grids.weights
        self.basis = [  # each block has the axes (value and gradient, function, point)
            _to_float32(solver.mol.eval_gto("GTOval_sph_deriv1", block).transpose(0, 2, 1))
            for block in _split_blocks(solver.grids.coords, _BLOCK_SIZE)
        ]
        self.integrals = [_to_float32(lib.unpack_tril(block)) for block in self.fitting.loop(16)]

    def __call__(self, molecule: gto.Mole, density: np.ndarray, *_: Any, **__: Any) -> np.ndarray:
        orbitals = _to_float32(_factorize_density(density))
        packed = lib.pack_tril(2 * density - np.diag(np.diag(density)))
        coulomb = lib.unpack_tril(sum((block @ packed) @ block for block in self.fitting.loop(16)))
        exchange = np.zeros(density.shape)
        for block in self.integrals:
            factor = (orbitals.T @ block).reshape(-1, len(density))
            exchange -= dft.libxc.hybrid_coeff(FUNCTIONAL) / 2 * (factor.T @ factor)
        energy, semilocal = self._compute_semilocal(orbitals)
        return lib.tag_array(
            coulomb + exchange + semilocal,
            ecoul=np.sum(coulomb * density) / 2,
            exc=energy + np.sum(exchange * density) / 2,
        )

    def _compute_semilocal(self, orbitals: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the semilocal exchange-correlation energy and its potential matrix."""
        grid_orbitals = (orbitals.T @ block for block in self.basis)
        density = np.hstack([np.einsum("dop,op->dp", block, block[0]) for block in grid_orbitals])
        density = density * np.array([1.0, 2.0, 2.0, 2.0])[:, None]
        energy, potential = dft.numint.NumInt().eval_xc_eff(FUNCTIONAL, density, deriv=1)[:2]
        potential = _to_float32(potential * self.weights * np.array([0.5, 1.0, 1.0, 1.0])[:, None])
        matrix = np.zeros((len(orbitals),) * 2)
        for block, values in zip(self.basis, _split_blocks(potential.T, _BLOCK_SIZE), strict=True):
            matrix += block[0] @ np.einsum("dfp,dp->fp", block, values.T).T
        return float(np.sum(energy * density[0] * self.weights)), matrix + matrix.T


def _to_float32(array: np.ndarray) -> np.ndarray:
    """Return a float32 copy without tiny values, whose subnormal products slow the processor."""
    array = array.astype(np.float32, order="C")
    array *= np.abs(array) > 1e-11
    return array


def _factorize_density(density: np.ndarray) -> np.ndarray:
    """Return a low-rank matrix C with C Cᵀ = `density`."""
    values, vectors = np.linalg.eigh(density)
    return vectors[:, values > 1e-9] * np.sqrt(values[values > 1e-9])


def _build_grid(molecule: gto.Mole, level: int) -> dft.Grids:
    return dft.Grids(molecule).set(level=level).build(sort_grids=False)


def _split_blocks(rows: np.ndarray, block_size: int) -> list[np.ndarray]:
    return [rows[start : start + block_size] for start in range(0, len(rows), block_size)]
