"""The rows of the benchmark. A measurement is "module.function" followed by its arguments."""

from typing import NamedTuple


class Row(NamedTuple):
    feature: str
    interface: str
    input: str
    measurement: tuple
    peers: dict[str, tuple] = {}  # noqa: RUF012, as nothing changes it
    target: float | None = None  # the fastest peer's time divided by cgplugin's


def _list_schnet_peers(name, replicas=1):
    return {
        "SchNetPack": ("peers.time_schnetpack_md", name, replicas),
        "TorchMD-Net": ("peers.time_torchmd_step", name, replicas),
    }


def list_start_up_rows():
    imports = {
        m: {f"import {m}": ("timing.time_python", "-c", f"import {m}")}
        for m in ("scipy.linalg", "torch")
    }
    yield Row(
        "Start-up", "CLI", "--help", ("timing.time_command", "--help"), imports["scipy.linalg"], 1
    )
    first_step = "dynamics.time_run_command", "bundled 8", 64, 1
    yield Row("Start-up", "CLI", "run of one step", first_step, imports["torch"], 1)


def list_dynamics_rows(has_gpu):
    for name, replicas, target in (
        ("paper 8", 1, 30),
        ("paper 8", 300, 12),
        ("paper 2000", 1, 20),
        ("bundled 300", 1, None),
        ("bundled 3000", 1, None),
    ):
        measurement, peers = (
            ("dynamics.time_driver_step", name, replicas),
            _list_schnet_peers(name, replicas),
        )
        yield Row("CG step", "Python", f"{name} × {replicas}", measurement, peers, target)
    for name in ("paper 20000", "bundled 30000"):
        yield Row("CG step", "Python", f"{name} × 1", ("dynamics.time_driver_step", name, 1))
    measurement, peers = (
        ("dynamics.time_run_command", "paper 8", 300, 400),
        _list_schnet_peers("paper 8", 300),
    )
    yield Row("CG step", "CLI", "paper 8 × 300, 400 steps", measurement, peers)
    measurement, peers = (
        ("dynamics.time_run_command", "bundled 3000", 1, 1000),
        _list_schnet_peers("bundled 3000"),
    )
    yield Row("CG step", "CLI", "bundled 3000, 1,000 steps", measurement, peers)
    for name in ("paper 8", "bundled 3000"):
        peers = {"SchNetPack": ("peers.time_schnetpack_ase", name)}
        yield Row("CG force call", "ASE", name, ("dynamics.time_ase_call", name), peers)
        yield Row(
            "CG step", "OpenMM", name, ("dynamics.time_openmm_step", name), _list_schnet_peers(name)
        )
    for name in ("paper 8", "bundled 300", "bundled 3000"):
        yield Row(
            "CG step",
            "TorchForce",
            name,
            ("dynamics.time_openmm_step", name, "torch"),
            _list_schnet_peers(name),
        )
    for interface in ("ASE", "OpenMM"):
        measurement = "dynamics.time_interface_overhead", interface.lower(), "bundled 8"
        peers = {"an empty force": (f"dynamics.time_empty_{interface.lower()}", "bundled 8")}
        yield Row("Added to a force call", interface, "bundled 8", measurement, peers, 1 / 1.5)
    paper_system = "paper 8", 300
    peers = {"BLAS": ("peers.time_matrix_product",)}
    yield Row(
        "10¹² operations",
        "Python",
        "paper 8 × 300",
        ("dynamics.time_teraflop", *paper_system),
        peers,
        0.6,
    )
    measurement, peers = (
        ("dynamics.time_driver_step", *paper_system, 2),
        {"one thread": ("dynamics.time_driver_step", *paper_system, 1)},
    )
    yield Row("CG step, two threads", "Python", "paper 8 × 300", measurement, peers, 1.7)
    peers = {"all-atom OpenMM": ("peers.time_all_atom_nanosecond",)}
    for count in (2, 64):
        measurement = "dynamics.time_nanosecond", "bundled 8", count
        yield Row("A nanosecond", "Python", f"bundled 8 × {count}", measurement, peers, 20)
    if has_gpu:
        peers = {"SchNetPack": ("peers.time_schnetpack_md", "paper 270", 64, "cuda")}
        measurement = "dynamics.time_driver_step", "paper 270", 64, None, "cuda"
        yield Row("CG step", "CUDA", "paper 270 × 64", measurement, peers, 13)
        yield Row("Multipoles of a drug", "CUDA", "2,400", ("multipoles.time_batch", 200, "cuda"))


def list_building_rows():
    for name, batch in (("paper 8", 128), ("bundled 8", 128), ("bundled 300", 3)):
        peers = {"SchNetPack": ("peers.time_schnetpack_training", name, batch)}
        peers["TorchMD-Net"] = "peers.time_torchmd_training", name, batch
        measurement = "building.time_training", name, batch
        yield Row(
            "Training, per frame", "Python", f"{name}, batches of {batch}", measurement, peers, 2
        )
    peers = {"all-atom OpenMM": ("peers.time_all_atom_nanosecond",)}
    for time in (0.1, 1):
        yield Row(
            "reference, per ns", "CLI", f"{time} ns", ("building.time_reference", time), peers
        )
    for suffix, frames, water in (
        ("trr", 100, True),
        ("trr", 1_000, True),
        ("xtc", 1_000, True),
        ("dcd", 1_000, True),
        ("nc", 1_000, True),
        ("trr", 30_000, False),
    ):
        size = f"{frames:,} frames of {'9,000' if water else 22} atoms, {suffix}"
        peers = {"reading in MDAnalysis": ("building.time_reading", suffix, frames, water)}
        yield Row("map", "Python", size, ("building.time_mapping", suffix, frames, water), peers)
    for feature in ("train", "distill", "compare"):
        for frames in (2_000, 20_000):
            yield Row(feature, "CLI", f"{frames:,} frames", (f"building.time_{feature}", frames))


def list_multipole_rows():
    feature = "Multipoles of a drug"
    peers = {"PIL-Net": ("multipoles.time_pilnet",), "GFN2-xTB": ("multipoles.time_xtb",)}
    yield Row(feature, "ASE", "one by one", ("multipoles.time_single_predictions",), peers)
    for copies in (20, 200):
        yield Row(feature, "Python", f"{12 * copies:,}", ("multipoles.time_batch", copies), peers)
        yield Row(
            feature, "CLI", f"{12 * copies:,}", ("multipoles.time_file_prediction", copies), peers
        )
    for size in (1_000, 10_000):
        yield Row("Multipoles", "Python", f"{size:,} atoms", ("multipoles.time_large_system", size))
    for suffix in ("json", "cube", "xml"):
        measurement = "multipoles.time_smiles_command", f"out.{suffix}"
        yield Row("Multipoles", "CLI", f"one SMILES to {suffix}", measurement)
    for count in (100, 1_000):
        peers = {"embedding in RDKit": ("multipoles.time_embedding", count)}
        yield Row(
            "Fitted charges",
            "CLI",
            f"{count:,} ligands",
            ("multipoles.time_charge_fitting", count),
            peers,
        )
    for size in (30, 300, 3_000):
        atoms, peers = (
            f"{size:,} atoms",
            {"GFN2-xTB": ("multipoles.time_xtb", size)} if size < 1e3 else {},
        )
        yield Row("Multipole forces", "ASE", atoms, ("multipoles.time_ase_forces", size), peers)
        yield Row(
            "Multipole forces", "OpenMM", atoms, ("multipoles.time_openmm_forces", size), peers
        )
        if peers:
            measurement = "multipoles.time_openmm_forces", size, "torch"
            yield Row("Multipole forces", "TorchForce", atoms, measurement, peers)
    for smiles in ("O", "CCO"):
        yield Row("label", "CLI", smiles, ("multipoles.time_labeling", smiles))
    measurement, peers = (
        ("multipoles.time_training", "equivariant"),
        {"PIL-Net": ("multipoles.time_training", "pilnet")},
    )
    yield Row("train-multipoles", "CLI", "an epoch of the bundled labels", measurement, peers)


def list_moinn_rows():
    peers = {"SchNetPack": ("moinn.time_schnetpack_features", 10_000)}
    for name in ("moinn-qm9", "moinn"):
        yield Row(
            "MoINN types",
            "Python",
            f"10,000 of QM9, {name}",
            ("moinn.time_typing", name, 10_000),
            peers,
            3,
        )
    for copies in (2, 6, 18):
        measurement = "moinn.time_protein_moieties", copies
        yield Row("MoINN moieties", "Python", f"{582 * copies:,} protein atoms", measurement)
    for line in ("moieties --pictures 20", "select --count 100", "train-moinn --epochs 1"):
        for count in (1_000, 10_000):
            yield Row(
                f"MoINN {line.split()[0]}",
                "CLI",
                f"{count:,} of QM9",
                ("moinn.time_qm9_command", line, count),
            )
    yield Row("MoINN select", "CLI", "130,831 of QM9", ("moinn.time_full_qm9_selection",))
    for frames in (1_000, 10_000):
        yield Row(
            "MoINN reaction-coordinate",
            "CLI",
            f"{frames:,} frames",
            ("moinn.time_reaction_coordinate", frames),
        )


def list_rows(has_gpu):
    return [
        *list_start_up_rows(),
        *list_dynamics_rows(has_gpu),
        *list_building_rows(),
        *list_multipole_rows(),
        *list_moinn_rows(),
    ]


def select_smallest_inputs(rows):
    """Drop the rows that repeat an earlier one at another size, and the one on all of QM9."""
    selected = {}
    for row in rows:
        names = [argument for argument in row.measurement if isinstance(argument, str)]
        selected.setdefault((row.feature, row.interface, *names), row)
    return [
        row for row in selected.values() if row.measurement[0] != "moinn.time_full_qm9_selection"
    ]
