"""A ParoQuant rotation, laid out for rotation.cuh.

In a round, a warp reads its 64 pairs (i, j) from shared memory in four accesses: the i of 32 pairs, their j, and the
same for the other 32. Channel c lies in bank c % 32. The pairs are ordered so that no access meets a bank twice.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantbench.errors import Unsupported
from quantbench.formats.rotation import Rotation
from quantbench.kernels.cuda.packing import TILE_K

ROTATION_ROUNDS = 8
_BANKS = 32


def pack_rotation(rotation: Rotation) -> tuple[Tensor, Tensor]:
    """uint8 [groups, rounds // 2, lane, round % 2, pair, (i, j, float16 angle)], and float32 [K]"""
    if rotation.group_size != TILE_K or rotation.rounds > ROTATION_ROUNDS:
        raise Unsupported(f"needs rotations in groups of {TILE_K}, and of at most {ROTATION_ROUNDS} rounds")
    if not torch.equal(rotation.theta.half().double(), rotation.theta.double()):
        raise Unsupported("needs angles that float16 holds exactly")
    if missing := ROTATION_ROUNDS - rotation.rounds:  # a turn by no angle changes nothing
        pairs = torch.cat([rotation.pairs, rotation.pairs[:1].expand(missing, -1)])
        rotation = replace(rotation, pairs=pairs, theta=pad(rotation.theta, (0, 0, 0, missing)))
    pairs, angles = _off_each_others_banks(rotation.pairs.long().reshape(-1, TILE_K), rotation.theta.half())
    shape = ROTATION_ROUNDS // 2, 2, -1, _BANKS, 2, 2
    turns = torch.cat([pairs.to(torch.uint8).view(shape), angles.view(torch.uint8).view(shape)], dim=-1)
    return turns.permute(2, 0, 3, 1, 4, 5).contiguous(), rotation.channel_scales.float().flatten()


def _off_each_others_banks(channels: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """[rounds x groups, 128] and an angle for each pair -> the same turns, [.., 64, (i, j)] and [.., 64]"""
    # Of a bank's four channels, two become an i and two a j. Turning (j, i) by minus the angle is the same turn.
    same_pair = (torch.arange(TILE_K, device=channels.device) ^ 1).expand_as(channels)
    is_swapped = _two_colours(same_pair, _neighbours(channels % _BANKS))[:, ::2]
    pairs, angles = channels.unflatten(1, (-1, 2)), angles.reshape(is_swapped.shape)
    pairs, angles = torch.where(is_swapped[..., None], pairs.flip(2), pairs), torch.where(is_swapped, -angles, angles)
    # The two pairs with an i in one bank go to one lane. Those with a j in one bank go to different accesses.
    banks = pairs % _BANKS
    is_second = _two_colours(_neighbours(banks[..., 0]), _neighbours(banks[..., 1]))
    order = (2 * banks[..., 0] + is_second).argsort(1)
    return pairs.take_along_dim(order[..., None], 1), angles.gather(1, order)


def _neighbours(banks: Tensor) -> Tensor:
    """For each place, another with the same bank, which has this one in turn."""
    order = banks.argsort(dim=1, stable=True)
    return order.gather(1, order.argsort(1) ^ 1)


def _two_colours(partners: Tensor, other_partners: Tensor) -> Tensor:
    """bool, so that each place differs from both of its partners.

    Following the two in turn goes round a cycle of even length. The places that are an even number of steps from the
    cycle's least one get False.
    """
    jump, least = other_partners.gather(1, partners), partners.gather(1, partners)
    for _ in range((TILE_K // 2 - 1).bit_length()):
        least, jump = torch.minimum(least, least.gather(1, jump)), jump.gather(1, jump)
    return least > least.gather(1, partners)
