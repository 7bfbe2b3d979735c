"""The blocks that Gemma 4 adds to a layer."""

from dataclasses import dataclass

from torch import Tensor

from tokometer_kernels.interface import Experts, Matrix, Norm

from .blocks import Block, Pass, experts_cost
from .cost import BlockCost

SIGNAL_SCALE = 2**-0.5  # it is the sum of two terms, and this gives it the variance of one


@dataclass(frozen=True, kw_only=True)
class MlpAndExpertsBlock(Block):
    """hidden += post_norm(the MLP's result + the experts'), each of which has norms before and after it."""

    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix
    mlp_post_norm: Norm
    router_norm: Norm
    router: Matrix
    experts_norm: Norm
    experts: Experts
    experts_post_norm: Norm
    post_norm: Norm

    def forward(self, run: Pass, cache: Tensor | None) -> None:
        kernels = run.kernels
        hidden = run.hidden
        result = run.projected(self.down.outputs)
        total = run.spare
        kernels.clear(total)

        inner = run.inner(self.down.inputs)
        kernels.linear(hidden, self.gate_up, inner, norm=self.mlp_norm)
        kernels.linear(inner, self.down, result)
        kernels.add_normed(result, self.mlp_post_norm, total)

        choices = run.inner(self.router.outputs)
        kernels.linear(hidden, self.router, choices, norm=self.router_norm)
        kernels.clear(result)
        kernels.mix(hidden, choices, self.experts, result, self.experts_norm)
        kernels.add_normed(result, self.experts_post_norm, total)

        kernels.add_normed(total, self.post_norm, hidden)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.gate_up, self.down, self.router, *self.experts.gate_ups, *self.experts.downs

    @property
    def cost(self) -> BlockCost:
        return experts_cost(self.experts, self.gate_up, self.down, self.router)


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddingBlock(Block):
    """Reminds a layer of each row's token: hidden += post_norm(output(gelu(gate(hidden)) * signal)).

    The signal is the token's row in the layer's own table, and a projection of the token's usual embedding.
    """

    table: Matrix
    projection: Matrix
    projection_norm: Norm
    gate: Matrix
    output: Matrix
    post_norm: Norm

    def forward(self, run: Pass, cache: Tensor | None) -> None:
        kernels = run.kernels
        width = self.table.inputs
        signal = run.projected(width)
        inner = run.inner(width)

        kernels.embed(self.table, run.batch.tokens, signal, width**0.5)
        kernels.linear(run.embedded, self.projection, inner, scale=self.projection.inputs**-0.5)
        kernels.add_normed(inner, self.projection_norm, signal)

        kernels.linear(run.hidden, self.gate, inner, activation="gelu_tanh", scale=SIGNAL_SCALE)
        kernels.multiply(signal, inner)
        result = run.projected(self.output.outputs)
        kernels.linear(inner, self.output, result)
        kernels.add_normed(result, self.post_norm, run.hidden)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.projection, self.gate, self.output

    @property
    def tables(self) -> tuple[Matrix, ...]:
        return (self.table,)

    @property
    def cost(self) -> BlockCost:
        return BlockCost(self.matrices)


@dataclass(frozen=True)
class ScalarBlock(Block):
    """hidden *= scalar"""

    scalar: float

    def forward(self, run: Pass, cache: Tensor | None) -> None:
        run.kernels.rescale(run.hidden, self.scalar)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return ()

    @property
    def cost(self) -> BlockCost:
        return BlockCost(self.matrices)
