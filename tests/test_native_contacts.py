"""Contact restraints on synthetic chains: for a stable fold, and for nothing else."""

import numpy as np
import pytest
from models import create_peptide

from cgplugin.cg.dataset import Dataset
from cgplugin.training.priors.bonded import fit_prior
from cgplugin.training.priors.native_contacts import find_native_contacts

FRAME_COUNT, WALKER_COUNT = 480, 4


def build_helix(residue_count):
    index = np.arange(residue_count)
    angle = np.radians(100) * index
    return np.column_stack([2.3 * np.cos(angle), 2.3 * np.sin(angle), 1.5 * index])


def build_bundle():
    """Three antiparallel helices of 12 residues, whose axes are 9 Å apart."""
    helix = build_helix(12)
    antiparallel = helix * [1, -1, -1] + [9, 0, 16.5]
    return np.vstack([helix, antiparallel, helix + np.array([4.5, 7.8, 0])])


def add_noise(structure, seed=0, amplitude=0.25):
    noise = np.random.default_rng(seed).normal(size=(FRAME_COUNT, *structure.shape[-2:]))
    return structure + amplitude * noise


def simulate_diffusion(structure, displacement, walker_count):
    """Random walks from one structure, with this final RMS displacement in Å per coordinate."""
    shape = walker_count, FRAME_COUNT // walker_count, *structure.shape
    steps = np.random.default_rng(1).normal(0, displacement / np.sqrt(shape[1]), shape)
    return structure + steps.cumsum(1).reshape(-1, *structure.shape)


def find_contacts(frames):
    return find_native_contacts(create_peptide("ALA " * frames.shape[1]).mapping, [frames]).tolist()


def fit_contacts(*trajectories):
    mapping = create_peptide("ALA " * trajectories[0].shape[1]).mapping
    datasets = [Dataset(mapping, 300.0, x, None, None, np.ones(len(x))) for x in trajectories]
    prior = fit_prior(*datasets)
    return prior["contacts"].beads.tolist() if "contacts" in prior else []


def test_a_stable_fold_gets_restraints_on_its_close_pairs():
    bundle = build_bundle()
    distances = np.linalg.norm(bundle[:, None] - bundle, axis=-1)
    actual = set(map(tuple, fit_contacts(add_noise(bundle), add_noise(bundle, 1))))
    assert actual >= set(map(tuple, np.argwhere(np.triu(distances < 9.9, 4)).tolist()))
    assert actual <= set(map(tuple, np.argwhere(np.triu(distances < 10.1, 4)).tolist()))


def test_a_fold_with_correlated_motion_gets_restraints():
    """Half of the variance relaxes over a hundredth of the trajectory."""
    bundle, decay = build_bundle(), np.exp(-100 / FRAME_COUNT)
    slow = add_noise(np.zeros_like(bundle), 2)
    for index in range(1, FRAME_COUNT):
        slow[index] = decay * slow[index - 1] + np.sqrt(1 - decay**2) * slow[index]
    assert len(find_contacts(add_noise(bundle + slow))) > 3 * len(bundle)


def test_a_tail_outside_the_core_is_not_restrained():
    """The tail is a helix that has had no time to melt."""
    chain = np.vstack([build_bundle(), build_helix(20) + np.array([4.5, 7.8, 20])])
    contacts = np.array(find_contacts(add_noise(chain)))
    assert len(contacts) > 100 and contacts.max() < 46


def test_an_extended_chain_or_an_isolated_helix_gets_none():
    assert find_contacts(add_noise(create_peptide("ALA " * 30).starts[0])) == []
    assert find_contacts(add_noise(build_helix(30))) == []


@pytest.mark.parametrize("walker_count", [1, WALKER_COUNT])
@pytest.mark.parametrize("displacement", [0.8, 2.0])
def test_a_compact_chain_that_is_still_drifting_gets_none(displacement, walker_count):
    frames = add_noise(simulate_diffusion(build_bundle(), displacement, walker_count))
    if displacement < 1:  # a limit on the spread of each distance would not detect this drift
        assert np.linalg.norm(frames[:, 5] - frames[:, 18], axis=-1).std() < 1.2
    assert find_contacts(frames) == []


def test_walkers_or_data_sets_in_different_conformations_give_none():
    bundle = build_bundle()
    first, second = add_noise(bundle), add_noise(np.roll(bundle, 5, axis=0), 1)
    assert find_contacts(first) and find_contacts(second)
    assert find_contacts(np.vstack([first, second])) == []
    assert fit_contacts(first, second) == []
