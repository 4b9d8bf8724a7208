"""Qwen3.5's linear attention, a gated delta rule, as a `Recurrence` that any `Layout` can run.

transformers' own layer keeps its state in a cache that is overwritten in place, so no gradient could flow from an
answer back into its prompt. This uses the same weights and the same kernels, and returns the state instead.

Tensor names end in their axes: R rows, T tokens in a row, L tokens, M the model's width, C convolved channels,
H value heads, D head size, I inputs.
"""

import sys
from typing import Any

import torch
from torch.nn.functional import conv1d, silu, softplus

from tunery.learner.network import Layout, State

CLASS_NAMES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
_CHUNK_TOKENS = 64  # the kernel pads each row to a multiple of its chunk


class DeltaNet:
    """One such layer. Its state is the convolution's latest inputs, and a matrix for each head."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._kernels = sys.modules[type(module).__module__]

    def forward(self, hidden_states: torch.Tensor, *, layout: Layout, **_: object) -> torch.Tensor:
        """Take the place of the module's own `forward`."""
        module = self._module
        hidden_LM = hidden_states[0]
        projections = (module.in_proj_qkv, module.in_proj_a, module.in_proj_b)
        outputs_LHD = layout.recur(self, torch.cat([project(hidden_LM) for project in projections], 1))
        gated_LHD = module.norm(outputs_LHD, module.in_proj_z(hidden_LM).view_as(outputs_LHD))
        outputs: torch.Tensor = module.out_proj(gated_LHD.flatten(1))
        return outputs[None]

    def empty_state(self, rows: int) -> State:
        module = self._module
        like = module.conv1d.weight
        return (
            like.new_zeros(rows, module.conv_kernel_size - 1, module.conv_dim),
            like.new_zeros(rows, module.num_v_heads, module.head_k_dim, module.head_v_dim, dtype=torch.float32),
        )

    def advance(
        self, state: State, inputs_RTI: torch.Tensor, lengths_R: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, State]:
        module = self._module
        recent_RTC, matrices = state
        rows, width, _ = inputs_RTI.shape
        new_RTC, decay_RTH, write_RTH = inputs_RTI.split([module.conv_dim, module.num_v_heads, module.num_v_heads], 2)
        joined_RTC = torch.cat([recent_RTC, new_RTC], 1)
        convolved_RTC = silu(conv1d(joined_RTC.mT, module.conv1d.weight, groups=module.conv_dim)).mT
        queries, keys, values = convolved_RTC.split([module.key_dim, module.key_dim, module.value_dim], 2)
        decay_RTH = -module.A_log.float().exp() * softplus(decay_RTH.float() + module.dt_bias)
        write_RTH = write_RTH.sigmoid()
        if lengths_R is None:
            recent_RTC = joined_RTC[:, width:]
        else:
            steps_T = torch.arange(joined_RTC.shape[1], device=lengths_R.device)
            latest_RT = lengths_R[:, None] + steps_T[: recent_RTC.shape[1]]
            recent_RTC = joined_RTC.take_along_dim(latest_RT[..., None], 1)
            # Padding neither decays the matrices nor writes to them.
            is_token_RT1 = (steps_T[:width] < lengths_R[:, None])[..., None]
            decay_RTH = decay_RTH * is_token_RT1
            write_RTH = write_RTH * is_token_RT1
        repeats = module.num_v_heads // module.num_k_heads  # not every release of the kernels groups heads
        kernels = self._kernels
        rule = kernels.torch_chunk_gated_delta_rule if width > 1 else kernels.torch_recurrent_gated_delta_rule
        outputs_RTHD, matrices = rule(
            queries.reshape(rows, width, -1, module.head_k_dim).repeat_interleave(repeats, 2),
            keys.reshape(rows, width, -1, module.head_k_dim).repeat_interleave(repeats, 2),
            values.reshape(rows, width, -1, module.head_v_dim),
            g=decay_RTH,
            beta=write_RTH,
            chunk_size=min(width, _CHUNK_TOKENS),
            initial_state=matrices,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return outputs_RTHD, (recent_RTC, matrices)
