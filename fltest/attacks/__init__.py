"""Attacks, written once against the client seam."""

from fltest._base.hooks import Params
from fltest.attacks.colluding import CroppedBackdoor, LittleIsEnough
from fltest.attacks.poisoning import Backdoor, LabelFlip
from fltest.attacks.privacy import GradientInversion, MembershipInference
from fltest.attacks.tampering import Gaussian, InflatedCount, ModelReplacement, NotANumber, SignFlip

ATTACKS: dict[str, type[Params]] = {
    "label_flip": LabelFlip,
    "gaussian": Gaussian,
    "sign_flip": SignFlip,
    "model_replacement": ModelReplacement,
    "backdoor": Backdoor,
    "little_is_enough": LittleIsEnough,
    "little_is_enough_cropped_backdoor": CroppedBackdoor,
    "nan": NotANumber,
    "inflated_count": InflatedCount,
    "dlg": GradientInversion,
    "membership_inference": MembershipInference,
}
