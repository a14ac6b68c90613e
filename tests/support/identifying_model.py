"""A space whose model and parameters put patient ids in every field that MLflow has."""

from tests.support.commands import write_model
from trainables.data.phantoms.brain import write_brains

_MODEL = """
    def __init__(self, config, context):
        super().__init__(config, context)
        self.patient = "".join(volume.patient for volume in context.train.volumes[:1])

    def train_epoch(self, epoch):
        print("training on", self.patient)
        {logging}
        if self.config.x == 3:
            raise ValueError(f"cannot read {{self.patient}}")
        return super().train_epoch(epoch)

    def evaluate(self, data):
        scale = self.config.x * self.total
        scores = {{v.patient: scale * int(v.patient[-2:]) for v in data.volumes}}
        metrics = {{f"dice_{{patient}}": score for patient, score in scores.items()}}
        metrics |= {{"score": sum(scores.values()) / len(scores), "sharpness": 1.0}}
        rows = [{{"patient": patient, "score": score}} for patient, score in scores.items()]
        tables = {{"worst": [{{"who": patient}} for patient in scores], self.patient: [{{"n": 1}}]}}
        return Evaluation(metrics, rows, tables=tables)
"""


def write_identifying_space(directory, calls_mlflow=False):
    """Return the space's path and the patient ids. The trial with x = 3 fails."""
    write_brains(directory / "scans", patient_count=12, shape=(12, 32, 32))
    patients = sorted(path.name for path in (directory / "scans").iterdir() if path.is_dir())
    log_statement = 'mlflow.set_tag("own", {!s})' if calls_mlflow else ""
    space = write_model(
        directory,
        _MODEL.format(logging=log_statement.format("self.patient")),
        f'x = [1, 2, 3]\nexcluded = ["{patients[0]}"]\natlas = "/home/jo_smith/atlas.nii"',
        f'notes = "Without {patients[1]}"\n[data]\ndataset = "brats"\npath = "scans"\nsize = 32\n'
        f'[baseline]\nx = 1.0\nexcluded = "{patients[0]}"',
        "from trainables.contract import Evaluation\n"
        + ("import mlflow\n" if calls_mlflow else "")
        + log_statement.format(repr(patients[2])),
        'excluded: str = ""; atlas: str = ""',
    )
    return space, patients
