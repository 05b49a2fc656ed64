"""Attacks, written once against the client seam."""

from fltest._base.hooks import Params
from fltest.attacks.poisoning import Backdoor, LabelFlip
from fltest.attacks.privacy import GradientInversion, MembershipInference
from fltest.attacks.tampering import Gaussian, ModelReplacement, SignFlip

ATTACKS: dict[str, type[Params]] = {
    "label_flip": LabelFlip,
    "gaussian": Gaussian,
    "sign_flip": SignFlip,
    "model_replacement": ModelReplacement,
    "backdoor": Backdoor,
    "dlg": GradientInversion,
    "membership_inference": MembershipInference,
}
