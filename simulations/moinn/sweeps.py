"""S3, S4.1 and S6: how many types form, by K, α, the cutoffs and the objective.

Heads are fitted on moinn-qm9's features, in ten minutes. Run it again to resume.
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from qm9 import read_splits

from cgplugin.moinn.model import USED_SHARE, MoINN
from cgplugin.moinn.objective import ENTROPY_WEIGHTS, Objective
from cgplugin.training.loop import Schedule
from cgplugin.training.moinn import train_head
from cgplugin.workflows.moieties import take_census

TYPE_COUNTS, ALPHAS, CUTOFFS = (10, 30, 100, 300), (0.01, 0.1, 0.3), (1.6, 1.8, 2.2, 2.6, 3.0, 4.0)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path)
directory = parser.parse_args().output_directory
directory.mkdir(parents=True, exist_ok=True)
library, test = read_splits(slice(2_200), slice(-1_000, None))
molecules, sizes = library.molecules(), np.array([len(entry.numbers) for entry in test.entries])


def run_case(type_count=100, alpha=0.16, **options):
    """Train a head, and return its type counts and mean moiety size on the test molecules."""
    objective = Objective(**options)
    key = type_count, alpha, objective.name, objective.bond_cutoff, objective.bead_cutoff
    path = directory / ("-".join(map(str, key)) + ".json")
    if not path.exists():
        model = MoINN.load("moinn-qm9")
        model.type_count = type_count
        split, schedule = np.split(np.arange(len(library)), [2_000]), Schedule(20, 50, 3e-3)
        train_head(model, molecules, *split, schedule, alpha, objective=objective)
        is_used = np.array([s.max(0) > USED_SHARE for s in model.assign_each(test.molecules())])
        moiety_count = sum(
            len(molecule.moieties) for molecule in take_census(test, model).molecules
        )
        result = {
            "all": is_used.any(0).sum(),
            "each": is_used.sum(1),
            "size": sizes.sum() / moiety_count,
        }
        path.write_text(json.dumps({name: value.tolist() for name, value in result.items()}))
    result = json.loads(path.read_text())
    print(
        f"K {type_count}, α {alpha}, {objective}: {result['all']} types, "
        f"{np.mean(result['each']):.1f} in a molecule, {result['size']:.1f} atoms in a moiety",
        flush=True,
    )
    return result


figure, (by_count, by_size, by_cutoff) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
for alpha in ALPHAS:
    runs = {count: run_case(count, alpha) for count in TYPE_COUNTS}
    by_count.semilogx(
        TYPE_COUNTS, [run["all"] for run in runs.values()], "o-", label=f"α = {alpha}"
    )
    type_counts = np.array(runs[100]["each"])
    frequent_sizes = np.flatnonzero(np.bincount(sizes) >= 5)
    by_size.plot(
        frequent_sizes, [type_counts[sizes == n].mean() for n in frequent_sizes], "o-", ms=4
    )
for label, slope in (("bead cutoff 3.5 Å", 0), ("both cutoffs increase", 1)):
    runs = [run_case(bond_cutoff=r, bead_cutoff=round(3.5 + slope * (r - 1.8), 1)) for r in CUTOFFS]
    by_cutoff.plot(CUTOFFS, [run["all"] for run in runs], "o-", label=label)
for name in ("mincut", "diffpool"):
    run_case(alpha=ENTROPY_WEIGHTS[name], name=name)
by_count.set(xlabel="K", ylabel="types used")
by_size.set(xlabel="atoms", ylabel="types in a molecule, K = 100")
by_cutoff.set(xlabel="bond cutoff (Å)", ylabel="types used", ylim=(0, None))
by_count.legend()
by_cutoff.legend()
figure.savefig(directory / "sweeps.png", dpi=90)
print(f"Wrote {directory / 'sweeps.png'}")
