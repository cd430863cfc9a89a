"""The notes that say why a result may not be comparable with the others in its table."""

from collections.abc import Iterator, Mapping
from typing import Any

from glc.config import Config, Role, get_role_values
from glc.engine.results import Result
from glc.experiments.paper import EXPECTED_SKIP_COUNTS


def list_changes(settings: Mapping[str, Any], reference: Mapping[str, Any]) -> list[str]:
    """Return "KEY value" for each setting that differs from `reference`."""
    return [f"{key} {value}" for key, value in settings.items() if reference.get(key) != value]


def list_caveats(result: Result) -> Iterator[str]:
    """Yield the notes that a result gets in any table."""
    metrics = result.metrics
    published_count = (metrics.get("published_overlap") or {}).get("clips", 0)
    leaked_count = (metrics.get("training_clips") or 0) - published_count
    if published_count:
        yield f"{published_count} test clips overlap training clips, as in the published split."
    if leaked_count > 0:
        yield f"{leaked_count} of the test clips were trained on."
    skip_count = metrics["skipped_clips"]
    if skip_count > EXPECTED_SKIP_COUNTS.get(metrics["split"], skip_count):
        total = metrics["clips"] + skip_count
        yield f"Only part of the split: {metrics['clips']} of its {total} clips were scored."
    if result.is_crossval:
        yield f"Pooled over {metrics['folds']} folds of a cross-validation."
    elif result.test_cfg.DATA.FOLDS:
        yield f"Only fold {result.test_cfg.DATA.FOLD} of a cross-validation."
    if not result.tests_own_weights:
        yield f"A test of the weights {metrics['weights']}."
    for key, values in (metrics.get("departures") or {}).items():
        yield f"Trained with {key} {values['trained']}, and tested with {values['tested']}."


def list_input_caveats(result: Result, reference_cfg: Config) -> Iterator[str]:
    """Yield a note if the frames or crops differ from the reference's, which changes scores."""
    reference = get_role_values(reference_cfg, Role.PACK)
    settings = get_role_values(result.test_cfg, Role.PACK)
    del settings["TEST.PROTOCOL"], settings["DATA.INPUTS"]  # neither changes the frames or crops
    changes = list_changes(settings, reference)
    if changes:
        yield f"Tested with other frames or crops than the last row: {', '.join(changes)}."
