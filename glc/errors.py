"""The exception for invalid input, and helpers that format its messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class GlcError(Exception):
    """Invalid input. The message names the file or key and the cause, and needs no traceback."""


def find_closest_name(name: str, known_names: Iterable[str]) -> str | None:
    """Return the known name that is most similar to `name`, ignoring case, or None if none is."""
    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    matches = get_close_matches(name.lower(), names_by_lowercase, n=1, cutoff=0.65)
    return names_by_lowercase[matches[0]] if matches else None


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" to append to a message, or "" if no known name is similar."""
    closest_name = find_closest_name(name, known_names)
    return f" Did you mean '{closest_name}'?" if closest_name else ""


def format_names(names: Sequence[str], max_count: int = 10) -> str:
    """Join the first `max_count` names with commas, followed by the number of omitted ones."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
