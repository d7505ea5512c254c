"""A pre-norm transformer block."""

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from lit_layerstats.experiment.errors import ExperimentError


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        output: Tensor = self.out(scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2))
        return output


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), mask)
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


def blocks(width: int, depth: int, heads: int) -> nn.ModuleList:
    if min(width, depth, heads) < 1 or width % heads:
        raise ExperimentError(
            f"model.width, model.depth and model.heads must be positive, and the width a multiple of the heads; got "
            f"{width}, {depth} and {heads}"
        )
    return nn.ModuleList(Block(width, heads) for _ in range(depth))
