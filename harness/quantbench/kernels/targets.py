"""The device families that a kernel can be written for. A target is a family, not a minimum."""

CPU = "cpu"
TARGETS = {
    CPU: "any CPU",
    "sm70": "Volta (V100)",
    "sm80": "Ampere (A100, A10, RTX 30)",
    "sm89": "Ada (L4, L40, RTX 40)",
    "sm90": "Hopper (H100, H200)",
    "sm100": "data-centre Blackwell (B200, B300)",
    "sm120": "workstation Blackwell (RTX 50, RTX PRO, GB10)",
    "gfx1201": "RDNA 4 (Radeon AI PRO R9700, RX 9070)",
}
GPU_TARGETS = tuple(target for target in TARGETS if target != CPU)
SIMULATED_TARGETS = ("sm70", "sm80", "sm89", "sm90", "sm120")  # sm100's tensor cores are not simulated
HOPPER_ON = ("sm90", "sm100", "sm120")  # these have clusters, and can overlap launches
ADA_ON = ("sm89", *HOPPER_ON)  # these multiply FP8
AMPERE_ON = ("sm80", *ADA_ON)

_FAMILY_MEMBERS = {"sm72": "sm70", "sm86": "sm80", "sm87": "sm80", "sm103": "sm100", "sm121": "sm120"}


def target_of(architecture: str) -> str | None:
    """The target that a GPU architecture such as "sm86" or "gfx1201" belongs to, if any."""
    target = _FAMILY_MEMBERS.get(architecture, architecture)
    return target if target in TARGETS else None
