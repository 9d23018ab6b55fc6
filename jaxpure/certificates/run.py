"""Opening a certification run from its settings and its run folder."""

from pathlib import Path

from jaxpure.certificates.job import CertificateJob
from jaxpure.certificates.settings import CertificateSettings
from jaxpure.inputs.identities import Gradients
from jaxpure.inputs.opening import open_inputs
from jaxpure.protocols import Role
from jaxpure.runs.description import RunDescription, refuse_other_settings
from jaxpure.runs.folder import RunFolder
from jaxpure.runs.run import Run
from jaxpure.runs.warnings import TableWarning, check_accuracy


def open_certificates(settings: CertificateSettings, out: Path) -> Run:
    """Load and check everything that the settings name."""
    folder = RunFolder(out, settings.adopt)
    stored_settings = {"command": "certify", **settings.as_stored(), "adopt": None}
    refuse_other_settings(out, folder.description(), stored_settings, ["sigmas", *([] if settings.skip else ["skip"])])
    roles: list[Role] = ["classifier", "score"] if settings.purifier == "diffusion" else ["classifier"]
    inputs = open_inputs(settings, roles, works={"denoising": "chains"}, stored=folder.description(), scales=True)
    warning = check_accuracy(inputs.logits, inputs.classes, inputs.data)
    description = RunDescription(
        stored_settings | settings.selection(inputs.source),
        inputs,
        inputs.identities(Gradients.NONE),
        unused={key: value for key, value in settings.as_stored().items() if key in inputs.unused},
        also_free_to_change=["sigmas"],
        warnings=[TableWarning(warning)] if warning else [],
    )
    return Run(CertificateJob(inputs, settings), folder, description)
