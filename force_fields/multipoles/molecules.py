"""The molecules that get DFT labels: a test set, and a training queue ordered by usefulness."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdChemReactions, rdFingerprintGenerator

NEUTRAL_TEST_SMILES = """
CC(=O)Nc1ccc(O)cc1 CC(=O)Oc1ccccc1C(=O)O Cn1cnc2c1c(=O)n(C)c(=O)n2C CN1CCCC1c1cccnc1
Nc1ccc(cc1)S(N)(=O)=O O=c1[nH]cc(F)c(=O)[nH]1 Cn1cc[nH]c1=S CSCCC(N)C(=O)O NNC(=O)c1ccncc1
O=c1[nH]c2cc(Cl)ccc2o1 FC(F)OC(Cl)C(F)(F)F Cc1ncsc1CCCl Cc1ncc(n1CCO)[N+](=O)[O-] FC(F)(F)c1cccnc1
"""
ION_TEST_SMILES = """
CC(O)C(=O)[O-] [O-]C(=O)c1ccccc1F ClCCC(=O)[O-] CCCS(=O)(=O)[O-] [O-]c1ccc(Cl)cc1 CCc1nnn[n-]1
CC(=O)NCC(=O)[O-] CC(C)C[S-] C[NH+]1CCOCC1 [NH3+]CCc1ccccc1 CCNC(N)=[NH2+] CCc1c[nH]c[nH+]1
C[N+](C)(C)CCO Cc1cc[nH+]cc1Cl [NH3+]CC(F)(F)F CSCC[NH3+] NC(=[NH2+])c1cccs1 C[NH2+]CC(=O)OC
"""
# These are too small or too unusual to be selected from the pool.
ESSENTIAL_SMILES = """
O N C S F Cl [H][H] FF ClCl FCl N#N [C-]#[O+] O=C=O S=C=S O=C=S O=S=O O=S(=O)=O OO C#N C#C C=C C=O
CO CN CS CCl CF CC NN NO OCl SS [N-]=[N+]=O O=[O+][O-] O[N+](=O)[O-] OS(=O)(=O)O ON=O OC=O NC=O
ClCCl ClC(Cl)Cl ClC(Cl)(Cl)Cl FC(F)F FC(F)(F)F FS(F)(F)(F)(F)F CS(F)(F)(F)(F)F CN=[N+]=[N-]
C[N+]#[C-] CN=C=O CN=C=S CSC#N C=C=C C=C=O C=[N+]=[N-] CC#N CSSC CS(C)=O CS(C)(=O)=O CS(N)(=O)=O
CS(=O)(=O)F CS(=O)(=O)Cl CS(C)(=N)=O C[N+](C)(C)[O-] [O-][n+]1ccccc1 c1ccccc1 c1ccncc1 c1ccsc1
[Cl-] [F-] [OH-] [SH-] [NH4+] [OH3+] [C-]#N [S-]C#N [N-]=[N+]=[N-] [O-]N=O [O-][N+](=O)[O-]
[O-]C=O CC(=O)[O-] OC(=O)[O-] OS(=O)(=O)[O-] [O-][Cl+3]([O-])([O-])[O-] [O-]Cl C[O-] C[S-] C[NH3+]
CS(=O)(=O)[O-] COS(=O)(=O)[O-] [O-]S(=O)(=O)C(F)(F)F [O-]C(=O)C(F)(F)F [O-]C(=O)c1ccccc1
[O-]S(=O)(=O)c1ccccc1 [O-]c1ccccc1 CC(=O)[N-]S(C)(=O)=O NC(N)=[NH2+] CNC(N)=[NH2+] c1c[nH+]c[nH]1
Cn1cc[n+](C)c1 C[N+](C)(C)C C[NH+](C)C C[NH2+]C C[S+](C)C c1cc[nH+]cc1 C[n+]1ccccc1 CC(N)=[NH2+]
[NH3+]CC(=O)[O-] CC([NH3+])C(=O)[O-] [NH3+]CCC(=O)[O-] [NH3+]CCCC(=O)[O-] [NH3+]CCS(=O)(=O)[O-]
C[N+](C)(C)CC(=O)[O-] [O-]C(=O)C1CCC[NH2+]1 [NH3+]C(CO)C(=O)[O-] [NH3+]C(CS)C(=O)[O-]
[O-]C(=O)C1CC[NH2+]CC1 [NH3+]CC(=O)NCC(=O)[O-] [NH3+]C(CC(=O)[O-])C(=O)[O-] NC(=[NH2+])NCC(=O)[O-]
[NH3+]CCC([NH3+])C(=O)[O-] [NH3+]Cc1ccc(cc1)C(=O)[O-] C[NH+]1CCN(C)CC1 C1CC[NH2+]CC1
OC(=O)CC(=O)[O-]
"""
# Reaction SMARTS, each with its relative frequency among the ions.
IONIZATION_WEIGHTS = {
    "[NX3;+0;!$(N-[!#6]);!$(N-[#6;!X4]);H2:1]>>[N+;H3:1]": 3,
    "[NX3;+0;!$(N-[!#6]);!$(N-[#6;!X4]);H1:1]>>[N+;H2:1]": 3,
    "[NX3;+0;!$(N-[!#6]);!$(N-[#6;!X4]);H0:1]>>[N+;H1:1]": 3,
    "[nX2;+0:1]>>[n+;H1:1]": 4,
    "[nX2;+0:1]>>[n+:1]C": 1,
    "[NX2;H1;$(N=C[#7]):1]>>[N+;H2:1]": 1,
    "[NX2;H0;$(N=C[#7]):1]>>[N+;H1:1]": 1,
    "[OH;$(OC=O):1]>>[O-;H0:1]": 6,
    "[OH;$(OS(=O)=O):1]>>[O-;H0:1]": 1,
    "[OH;$(Oc):1]>>[O-;H0:1]": 2,
    "[SH;X2:1]>>[S-;H0:1]": 1,
    "[nH;$(n:n),$(n:c:n):1]>>[n-;H0:1]": 1,
    "[NH;$(NS(=O)=O),$(N(C=O)C=O):1]>>[N-;H0:1]": 1,
}
_ELEMENT_WEIGHTS = {"S": 3.0, "F": 2.0, "Cl": 1.5}  # where the model-labeled set is least accurate
_MORGAN = rdFingerprintGenerator.GetMorganGenerator(radius=2)


def select_test_molecules(pool: Sequence[str]) -> list[str]:
    """Return the listed drugs and ions, and a sample of `pool` with 6 to 13 heavy atoms."""
    rng = np.random.default_rng(0)
    sizes = np.array([Chem.MolFromSmiles(smiles).GetNumHeavyAtoms() for smiles in pool])
    sampled = [
        pool[index]
        for size in range(6, 14)
        for index in rng.choice(np.flatnonzero(sizes == size), 4, replace=False)
    ]
    return NEUTRAL_TEST_SMILES.split() + sampled + ION_TEST_SMILES.split()


def iterate_training_molecules(pool: Sequence[str]) -> Iterator[str]:
    """Yield the essential molecules, and then five neutral molecules for every two ions."""
    molecules = [Chem.MolFromSmiles(smiles) for smiles in pool]
    ligands = (molecule for molecule in molecules if molecule.GetNumHeavyAtoms() > 9)
    frequency = Counter(key for molecule in ligands for key in _weigh_environments(molecule))
    small = [molecule for molecule in molecules if molecule.GetNumHeavyAtoms() <= 12]
    neutral = _rank_by_novelty(small, frequency)
    ions = [
        _rank_by_novelty(_ionize(small, reaction), frequency) for reaction in IONIZATION_WEIGHTS
    ]
    weights = np.array(list(IONIZATION_WEIGHTS.values()))
    rng = np.random.default_rng(0)
    yield from ESSENTIAL_SMILES.split()
    while True:
        yield from (next(neutral) for _ in range(5))
        yield from (next(ions[i], "O") for i in rng.choice(len(ions), 2, p=weights / weights.sum()))


def _ionize(molecules: Sequence[Chem.Mol], smarts: str) -> list[Chem.Mol]:
    reaction = rdChemReactions.ReactionFromSmarts(smarts)
    with rdBase.BlockLogs():
        products = (reaction.RunReactants((molecule,), 1) for molecule in molecules)
        ions = [Chem.MolFromSmiles(Chem.MolToSmiles(sets[0][0])) for sets in products if sets]
    return [ion for ion in ions if ion]


def _weigh_environments(molecule: Chem.Mol) -> dict[int, float]:
    """Return the weight of each Morgan environment of radius 0, 1 or 2."""
    output = rdFingerprintGenerator.AdditionalOutput()
    output.AllocateBitInfoMap()
    _MORGAN.GetSparseCountFingerprint(molecule, additionalOutput=output)
    return {
        key: _ELEMENT_WEIGHTS.get(molecule.GetAtomWithIdx(atom).GetSymbol(), 1.0)
        for key, ((atom, _), *_) in output.GetBitInfoMap().items()
    }


def _rank_by_novelty(molecules: Sequence[Chem.Mol], frequency: Counter) -> Iterator[str]:
    """Yield SMILES greedily by frequent, rarely covered environments per unit of DFT cost."""
    environments = [_weigh_environments(molecule) for molecule in molecules]
    coverage: Counter = Counter()

    def compute_gain(index: int) -> float:
        molecule = molecules[index]
        basis_size = 25 * molecule.GetNumHeavyAtoms() + 6 * Chem.AddHs(molecule).GetNumAtoms()
        return sum(
            weight * frequency[key] ** 0.7 / (1 + coverage[key]) ** 1.3
            for key, weight in environments[index].items()
        ) / (1 + (basis_size / 280) ** 2.5)

    heap = [(-compute_gain(index), index) for index in range(len(molecules))]
    heapq.heapify(heap)
    while heap:
        _, index = heapq.heappop(heap)
        if heap and -compute_gain(index) > heap[0][0]:
            heapq.heappush(heap, (-compute_gain(index), index))
        else:
            coverage.update(environments[index].keys())
            yield Chem.MolToSmiles(molecules[index])
