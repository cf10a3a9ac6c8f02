"""A small recommendation model: each rank holds some embedding tables, and a part of the batch.

Three ranks share four tables and a batch of seven, so neither splits evenly. Every step is checked
against the same model in one process. Run it with `python examples/dlrm.py`.
"""

import torch
from torch import nn

from spaces import Spaces, collectives, dist_run

TABLES, VOCABULARY, DIM, FEATURES, BATCH, STEPS = 4, 20, 8, 5, 7, 10


class Model(nn.Module):
    def __init__(self, owned: range) -> None:
        super().__init__()
        torch.manual_seed(0)
        tables = [nn.EmbeddingBag(VOCABULARY, DIM, mode="mean") for _ in range(TABLES)]
        self.tables = nn.ModuleDict({str(index): tables[index] for index in owned})
        self.bottom = nn.Sequential(nn.Linear(FEATURES, DIM), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear(DIM + (TABLES + 1) ** 2, 16), nn.ReLU(), nn.Linear(16, 1)
        )

    def embed(self, ids: torch.Tensor) -> list[torch.Tensor]:
        return [table(ids[int(index)]) for index, table in self.tables.items()]

    def loss(
        self, dense: torch.Tensor, embedded: list[torch.Tensor], clicks: torch.Tensor
    ) -> torch.Tensor:
        """These rows' share of the mean over the whole batch."""
        vectors = torch.cat([dense, *embedded], 1).unflatten(1, (TABLES + 1, DIM))
        logits = self.top(torch.cat([dense, (vectors @ vectors.mT).flatten(1)], 1)).squeeze(1)
        total = nn.functional.binary_cross_entropy_with_logits(logits, clicks, reduction="sum")
        return total / BATCH


def own_part(lengths: list[int], rank: int) -> range:
    return range(sum(lengths[:rank]), sum(lengths[: rank + 1]))


def train(space: Spaces) -> list[float]:
    """Gives the loss of each step."""
    tables_per_rank = collectives.balanced_split(TABLES, space.world_size)
    rows = list(own_part(collectives.balanced_split(BATCH, space.world_size), space.rank))
    model, whole = Model(own_part(tables_per_rank, space.rank)), Model(range(TABLES))
    optimizer = torch.optim.SGD([*model.parameters(), *whole.parameters()], lr=0.3)
    features, ids = torch.randn(BATCH, FEATURES), torch.randint(VOCABULARY, (TABLES, BATCH, 3))
    clicks, losses = torch.randint(2, (BATCH,)).float(), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        request = collectives.all_to_all(space, model.embed(ids), tables_per_rank)
        dense = model.bottom(features[rows])  # Overlaps the exchange, forward and backward.
        share = model.loss(dense, request.wait(), clicks[rows])
        share.backward()
        for parameter in (*model.bottom.parameters(), *model.top.parameters()):
            parameter.grad = collectives.all_reduce(space, parameter.grad)
        loss = collectives.all_reduce(space, share)

        expected = whole.loss(whole.bottom(features), whole.embed(ids), clicks)
        expected.backward()
        torch.testing.assert_close(loss, expected)
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(parameter.grad, whole.get_parameter(name).grad)
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    with Spaces() as space:
        for step, loss in enumerate(train(space)):
            collectives.rank0_print(f"step {step}: loss {loss:.6f}")
        collectives.rank0_print("All losses and gradients match the one-process run.")


if __name__ == "__main__":
    dist_run(main, world_size=3)
