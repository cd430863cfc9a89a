"""The order in which training visits the clips, as a function of the step number."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from glc.distributed import DistributedContext

REPEAT_STRIDE = 1 << 32  # above any epoch


class BatchRequest(NamedTuple):
    """The samples of one micro-batch on one rank."""

    epoch: int
    indices: list[int]
    is_filler: bool = False  # a zero-weight batch, which keeps a rank without samples synchronized
    # For each index, how many other samples of the epoch were drawn from its clip before it.
    repeats: Sequence[int] = ()

    def get_augmentation_epoch(self, position: int) -> int:
        """Return the epoch that seeds a sample's augmentation, which differs for each repeat."""
        return self.epoch + REPEAT_STRIDE * (self.repeats[position] if self.repeats else 0)


@dataclass(frozen=True)
class ResumableBatchSampler:
    """Divides each epoch's seeded samples into global batches. The last may be smaller.

    Attributes:
        sample_count: The number of clips, which is the number of samples in an epoch.
        batch_size: The number of samples in a step, over all ranks.
        seed: RNG_SEED.
        shares: For a mixture, each source's share of the samples. Otherwise an epoch is a
            permutation of the clips.
        sources: For a mixture, the source of each clip.
    """

    sample_count: int
    batch_size: int
    seed: int
    shares: Mapping[str, float] = field(default_factory=dict)
    sources: Sequence[str] = ()

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.sample_count / self.batch_size)

    def get_batch_size(self, step: int) -> int:
        """Return the number of samples in `step`, summed over all ranks."""
        start = step % self.steps_per_epoch * self.batch_size
        return min(self.batch_size, self.sample_count - start)

    def sample_epoch(self, epoch: int) -> np.ndarray:
        """Return an epoch's samples in order, each as `index + repeat * sample_count`.

        A source's sample count is its share rounded up or down at random, so it is right on
        average. None of its clips is repeated before all have been drawn.
        """
        rng = np.random.default_rng([self.seed, epoch])
        if not self.shares:
            return rng.permutation(self.sample_count)
        ends = np.cumsum(list(self.shares.values())) * self.sample_count
        counts = np.diff(np.floor(ends.round(6) + rng.random()).astype(int), prepend=0)
        samples = []
        for source, count in zip(self.shares, counts, strict=True):
            indices = rng.permutation(np.flatnonzero(np.equal(self.sources, source)))
            repeats, positions = np.divmod(np.arange(count), len(indices))
            samples.append(indices[positions] + repeats * self.sample_count)
        return rng.permutation(np.concatenate(samples))

    def iterate_requests(
        self, steps: range, context: DistributedContext, micro_batch_count: int = 1
    ) -> Iterator[BatchRequest]:
        """Yield `micro_batch_count` requests for this rank in each of the consecutive `steps`."""
        for step in steps:
            epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
            if step == steps.start or step_in_epoch == 0:
                order = self.sample_epoch(epoch)
            batch = order[step_in_epoch * self.batch_size :][: self.batch_size]
            micro_batches = np.array_split(batch, context.world_size * micro_batch_count)
            for samples in micro_batches[context.rank :: context.world_size]:
                is_filler = len(samples) == 0
                repeats, indices = np.divmod(batch[:1] if is_filler else samples, self.sample_count)
                yield BatchRequest(epoch, indices.tolist(), is_filler, repeats.tolist())
