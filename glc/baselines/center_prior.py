"""Center Prior: one Gaussian fitted to the training fixations."""

from torch import Tensor

from glc.config import Config
from glc.datasets.dataset import ClipDataset
from glc.metrics.heatmaps import get_label_grid
from glc.models.interface import GazeModel, get_model_args, register_model
from glc.models.prior import GaussianPrior


class CenterPrior(GaussianPrior, GazeModel):
    """Ignores the video, and predicts the same heatmap for every frame."""

    def fit(self, dataset: ClipDataset) -> None:
        self.fit_points(dataset.get_view_fixations())

    def forward(self, video: Tensor) -> Tensor:
        batch_size, _, frame_count, height, width = video.shape
        return self.compute_log_probabilities(get_label_grid((height, width))).expand(
            batch_size, frame_count, -1, -1
        )


@register_model("center_prior")
def build_center_prior(cfg: Config) -> CenterPrior:
    return CenterPrior(**get_model_args(cfg, CenterPrior))
