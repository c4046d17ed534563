"""Summaries of model files of every kind. Each kind imports only its own product's modules."""

from pathlib import Path
from typing import Any

from ase.data import chemical_symbols

from cgplugin import modelfile
from cgplugin.nn.architecture import Architecture


def describe_file(path: Path) -> dict[str, str]:
    """Return labeled lines that describe the force field, multipole or MoINN model in `path`."""
    contents = modelfile.read_contents(path, *modelfile.MODEL_KINDS)
    summary = {"File": str(path), "Kind": contents.kind}
    if contents.kind == "force field":
        from cgplugin.cg.forcefield import ForceField
        from cgplugin.reports.summary import describe_force_field

        summary |= describe_force_field(ForceField.from_stored(contents))
        summary.setdefault("Verdict", "none is recorded in this file")
        return summary
    if contents.kind == "multipole model":
        from cgplugin.multipoles.model import MultipoleModel
        from cgplugin.multipoles.reports.summary import describe_multipoles

        return summary | describe_multipoles(MultipoleModel.from_stored(contents))
    return summary | _describe_moinn(contents.manifest)


def _describe_moinn(manifest: dict[str, Any]) -> dict[str, str]:
    """Use only the manifest, because loading the model would import torch."""
    architecture = Architecture.from_manifest(manifest["architecture"])
    summary = {
        "Network": f"{architecture}; {manifest['type_count']} types",
        "Elements": " ".join(chemical_symbols[number] for number in manifest["elements"]),
    }
    for name, value in manifest["provenance"].items():
        if name == "training":
            summary["Variant"] = f"{value['variant']}, with the {value['objective']['name']} loss"
        else:
            summary[name.replace("_", " ").capitalize()] = str(value)
    return summary
