"""Plot a formic acid dimer's electrostatic energy by order against its separation, in scan.png."""

import numpy as np
from ase.data.s22 import create_s22_system
from ase.units import kcal, mol
from matplotlib.figure import Figure

from cgplugin.ase import MultipoleCalculator

dimer = create_s22_system("Formic_acid_dimer")
calculator = MultipoleCalculator(scales=[0])  # between the molecules only
is_second = calculator.get_decomposition(dimer).fragments == 1
axis = dimer[is_second].get_center_of_mass() - dimer[~is_second].get_center_of_mass()
initial_distance = np.linalg.norm(axis)

distances, rows = initial_distance + np.linspace(0, 3, 13), []
labels = ["charges", "+ dipoles", "+ quadrupoles", "+ octupoles"]
print(f"{'Å':>5}", *(f"{label:>14}" for label in labels), " kcal/mol")
for distance in distances:
    displaced = dimer.copy()
    displaced.positions[is_second] += axis * (distance / initial_distance - 1)
    by_order = calculator.get_decomposition(displaced).by_order / (kcal / mol)
    rows.append(by_order.sum(axis=0).cumsum())
    print(f"{distance:5.2f}", *(f"{energy:14.3f}" for energy in rows[-1]))

figure = Figure(figsize=(5, 3.5), layout="constrained")
axes = figure.add_subplot(xlabel="Distance between the centers (Å)", ylabel="Energy (kcal/mol)")
axes.plot(distances, rows, label=labels)
axes.legend(title="Formic acid dimer")
figure.savefig("scan.png", dpi=120)
print("Wrote scan.png")
