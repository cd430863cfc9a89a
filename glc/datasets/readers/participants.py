"""The participant of each recording in a study, so that no split separates one person's data.

The sources are, in order of precedence: `participant` in recording.yaml, the tracker's wearer ID,
and the top-level directory.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from glc.datasets.splits import normalize_name
from glc.errors import GlcError

# The lookarounds exclude resolutions such as 1080p60, and random IDs such as p3xqfab.
_PARTICIPANT_ID = re.compile(
    r"(?i:(?<![a-z])(?<!\d{3})(p|pp|vp|id|sub|subj|subject|participant|user|wearer)[-_ ]?\d++)"
    r"(?=([a-z]\d*)?(?![a-z\d]))"
)
_SUBJECT_ID = re.compile(r"[sS][-_ ]?\d+(?![a-z\d]{2})")  # further down, s1 is a session
_SESSION_ID = re.compile(
    r"(?<![a-z])((day|week|session|sess|ses|visit|round|wave|batch|task|condition)[-_ ]?\d+"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day|morning|afternoon|evening)(?![a-z])",
    re.IGNORECASE,
)
_ID_PADDING = re.compile(r"(?<=[a-z])[-_ ]?0*(?=\d+$)")
_DATE = re.compile(r"(19|20)\d\d([-_.]?)[01]\d\2[0-3]\d")


@dataclass(frozen=True)
class ParticipantSources:
    """What is known about the wearer of one recording. Each string is empty if unknown.

    Attributes:
        name: The recording's name, for messages.
        path_parts: Its path below the study root or the split directory.
        directory: The name of the directory that is presumed to be its participant's.
        declared: `participant` in recording.yaml.
        wearer_id: The tracker's identifier of the wearer.
    """

    name: str
    path_parts: tuple[str, ...]
    directory: str
    declared: str
    wearer_id: str


def _name_wearers(recordings: Sequence[ParticipantSources]) -> list[str]:
    """Return each recording's participant, in any of its spellings."""
    declared_by_wearer: dict[str, dict[str, str]] = defaultdict(dict)
    for recording in recordings:
        if recording.wearer_id and recording.declared:
            key = normalize_name(recording.declared)
            declared_by_wearer[recording.wearer_id][key] = recording.declared
    # An ID with several declared participants is a profile that they shared.
    shared_ids = {wearer for wearer, names in declared_by_wearer.items() if len(names) > 1}

    wearers_by_directory = defaultdict(set)
    directories_by_wearer = defaultdict(set)
    for recording in recordings:
        if recording.wearer_id and not recording.declared and recording.wearer_id not in shared_ids:
            wearers_by_directory[normalize_name(recording.directory)].add(recording.wearer_id)
            directories_by_wearer[recording.wearer_id].add(normalize_name(recording.directory))
    # A directory with several wearers, such as a download, is no participant if it is the only
    # one or if one of them appears elsewhere. Otherwise it is one person with several profiles.
    directory_count = len({normalize_name(recording.directory) for recording in recordings})
    mixed_directories = {
        directory
        for directory, wearers in wearers_by_directory.items()
        if len(wearers) > 1
        and (directory_count == 1 or any(len(directories_by_wearer[w]) > 1 for w in wearers))
    }

    name_by_wearer = {wearer: min(names.values()) for wearer, names in declared_by_wearer.items()}
    name_by_directory: dict[str, str] = {}
    for recording in recordings:
        directory = normalize_name(recording.directory)
        wearers = wearers_by_directory[directory]
        if recording.wearer_id in wearers and directory not in mixed_directories:
            name = name_by_wearer.setdefault(recording.wearer_id, recording.directory)
            name_by_directory.setdefault(directory, name)

    participants = []
    for recording in recordings:
        directory = normalize_name(recording.directory)
        if recording.declared:
            participants.append(recording.declared)
        elif directory in mixed_directories and recording.wearer_id:
            participants.append(name_by_wearer.get(recording.wearer_id, recording.wearer_id))
        else:
            participants.append(name_by_directory.get(directory, recording.directory))
    return participants


def _guess_person(parts: tuple[str, ...]) -> str:
    """Return the name of the person that a path suggests, such as "P01" for day2/P01, or ""."""
    path = "/".join(parts)
    if match := _PARTICIPANT_ID.search(path) or _SUBJECT_ID.match(path):
        return match[0]
    for part in parts:
        name = "" if _DATE.fullmatch(part) else _SESSION_ID.sub("", part).strip("-_ ")
        if name:
            # Pupil Capture numbers the recordings of each date from 000.
            return "" if name.isdigit() and _DATE.fullmatch(parts[0]) else name
    return ""


def _guess_people(recordings: Sequence[ParticipantSources]) -> list[str]:
    """Return the person that each path suggests, with one spelling for "P1" and "p-01"."""
    spellings: dict[str, str] = {}
    names = [_guess_person(recording.path_parts) for recording in recordings]
    return [spellings.setdefault(_ID_PADDING.sub("", normalize_name(name)), name) for name in names]


def _find_conflict(recordings: Sequence[ParticipantSources], participants: list[str]) -> str:
    """Return an error message if paths suggest that two participants are one person, or ""."""
    # For each person, one recording of each participant: an undeclared one if there is any.
    examples: dict[str, dict[str, ParticipantSources]] = defaultdict(dict)
    directories = defaultdict(set)
    people = _guess_people(recordings)
    for recording, participant, person in zip(recordings, participants, people, strict=True):
        directories[person].add(normalize_name(recording.directory))
        if person and (participant not in examples[person] or not recording.declared):
            examples[person][participant] = recording
    for person, by_participant in examples.items():
        pairs = sorted(by_participant.items(), key=lambda pair: bool(pair[1].declared))
        if len(directories[person]) > 1 and len(pairs) > 1 and not pairs[0][1].declared:
            first_participant, first = pairs[0]
            second_participant, second = pairs[1]
            return (
                f"{first.name} and {second.name} seem to be recordings of one person, but would "
                f"count as the participants '{first_participant}' and '{second_participant}'. "
                "Set `participant` in a recording.yaml for each, or make each person's directory "
                "the top-level one."
            )
    return ""


def _name_participants(recordings: Sequence[ParticipantSources]) -> list[str]:
    """Return each recording's participant under the first of its spellings, in NFC."""
    spellings: dict[str, str] = {}
    return [
        spellings.setdefault(normalize_name(name), unicodedata.normalize("NFC", name))
        for name in _name_wearers(recordings)
    ]


def assign_participants(
    recordings: Sequence[ParticipantSources], has_explicit_split: bool
) -> list[str]:
    """Return each recording's participant, or "" if it is unknown.

    Args:
        recordings: All recordings of a study.
        has_explicit_split: Whether the user defines the split. It then does not depend on the
            participants, so the people that paths suggest resolve a conflict.

    Raises:
        GlcError: If directory names suggest that two participants are one person.
    """
    participants = _name_participants(recordings)
    if has_explicit_split and _find_conflict(recordings, participants):
        renamed = [
            replace(recording, directory=person or recording.directory)
            for recording, person in zip(recordings, _guess_people(recordings), strict=True)
        ]
        participants = _name_participants(renamed)
    if conflict := _find_conflict(recordings, participants):
        raise GlcError(conflict)
    return participants
