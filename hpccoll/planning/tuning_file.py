"""The tuning file's format. Users keep these files, so every version must stay readable."""

import bisect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import hpccoll
from hpccoll.config import values
from hpccoll.config.files import (
    VERSION_KEY,
    check_version,
    naming_source,
    read_document,
    write_document,
)
from hpccoll.config.values import find_name
from hpccoll.errors import ConfigError
from hpccoll.planning.assembler import SMALLEST_SEGMENT_BYTES, UNADJUSTED, Adjustments
from hpccoll.schedules import registry
from hpccoll.schedules.collectives import COLLECTIVES

FORMAT_VERSION = 1
LARGEST_SEGMENT_BYTES = 2 * 1024 * 1024

_KEYS = (VERSION_KEY, "hpccoll", "mpi", "node_sizes", "shared_memory", "rules")
_RULE_KEYS = ("from_bytes", "below_bytes", "algorithm", *Adjustments._fields)

Value = TypeVar("Value")


class Setting(NamedTuple):
    """What a group must have in common with the one that was measured."""

    mpi: str
    node_sizes: tuple[int, ...]  # in rising order
    shared_memory: bool

    def __str__(self) -> str:
        sizes = " or ".join(map(str, sorted(set(self.node_sizes))))
        layout = f"{sum(self.node_sizes)} rank(s) on {len(self.node_sizes)} node(s) of {sizes}"
        return f"{layout}, {'with' if self.shared_memory else 'without'} shared memory, {self.mpi}"


class Rule(NamedTuple):
    """What a collective runs for a range of sizes. None leaves a choice to the library."""

    algorithm: str | None = None
    adjustments: Adjustments = UNADJUSTED
    from_bytes: int = 0
    below_bytes: int | None = None

    def choices(self) -> dict[str, object]:
        fields = {"algorithm": self.algorithm, **self.adjustments._asdict()}
        return {key: value for key, value in fields.items() if value is not None}

    def __str__(self) -> str:
        chosen = (f"{key}={value}".lower() for key, value in self.choices().items())
        return " ".join(chosen) or "default"


class Tuning(NamedTuple):
    setting: Setting
    rules: Mapping[str, Sequence[Rule]]  # by collective, in rising order of size


def save(path: str, tuning: Tuning) -> None:
    rules = {
        collective: [
            {"from_bytes": rule.from_bytes, "below_bytes": rule.below_bytes, **rule.choices()}
            for rule in its_rules
        ]
        for collective, its_rules in tuning.rules.items()
    }
    header = {VERSION_KEY: FORMAT_VERSION, "hpccoll": hpccoll.__version__}
    with naming_source(path):
        write_document(path, {**header, **tuning.setting._asdict(), "rules": rules})


def load(path: str) -> Tuning:
    with naming_source(f"tuning_file {path}"):
        document = read_document(path, example="`hpccoll tune` writes")
        # The version comes first, as it explains whatever else is strange in a newer file.
        for key, value in document.items():
            if find_name(key, [VERSION_KEY]):
                check_version(value, FORMAT_VERSION)
        fields = _fields(document, _KEYS)
        if missing := [key for key in _KEYS if key != "hpccoll" and fields.get(key) is None]:
            raise ConfigError(f"{missing[0]} is missing; `hpccoll tune` writes a whole file")
        setting = Setting(
            _convert(fields, "mpi", _to_text, "a name and a version"),
            _convert(fields, "node_sizes", _to_node_sizes, "a list of the ranks on each node"),
            _convert(fields, "shared_memory", values.to_flag, "true or false"),
        )
        with naming_source("rules"):
            listed = _fields(fields["rules"], COLLECTIVES)
        return Tuning(setting, {name: _rules(name, each) for name, each in listed.items()})


def _fields(given: object, known: Collection[str]) -> dict[str, object]:
    if not isinstance(given, dict):
        raise ConfigError(f"must be an object; got {given!r}")
    fields: dict[str, object] = {}
    for key, value in given.items():
        name = find_name(key, known)
        if name is None:
            raise ConfigError(f"unknown key {key!r}; the keys are {', '.join(known)}")
        if name in fields:
            raise ConfigError(f"{name} is given twice")
        fields[name] = value
    return fields


def _rules(collective: str, listed: object) -> list[Rule]:
    if not isinstance(listed, list):
        raise ConfigError(f"the rules of {collective} must be a list; got {listed!r}")
    rules = []
    for number, given in enumerate(listed, start=1):
        with naming_source(f"rule {number} of {collective}"):
            rules.append(_rule(collective, _fields(given, _RULE_KEYS)))
    rules.sort(key=lambda rule: rule.from_bytes)
    for first, second in itertools.pairwise(rules):
        if first.below_bytes is None or first.below_bytes > second.from_bytes:
            raise ConfigError(f"two rules of {collective} cover {second.from_bytes} bytes")
    return rules


def _rule(collective: str, fields: Mapping[str, object]) -> Rule:
    def optional(key: str, converter: Callable[[Any], Value], form: str) -> Value | None:
        is_given = not values.means_auto(fields.get(key))
        return _convert(fields, key, converter, form) if is_given else None

    def to_algorithm(value: object) -> str:
        if name := find_name(_to_text(value), registry.names(collective)):
            return name
        raise ValueError("unknown")

    segment_sizes = f"from {SMALLEST_SEGMENT_BYTES} to {LARGEST_SEGMENT_BYTES}"
    rule = Rule(
        optional("algorithm", to_algorithm, f"one of {', '.join(registry.names(collective))}"),
        Adjustments(
            optional("segment_bytes", _to_segment_size, segment_sizes),
            optional("single_copy", values.to_flag, "true or false"),
            optional("streaming_stores", values.to_flag, "true or false"),
        ),
        optional("from_bytes", values.to_size, "a size") or 0,
        optional("below_bytes", values.to_size, "a size"),
    )
    if rule.below_bytes is not None and rule.below_bytes <= rule.from_bytes:
        raise ConfigError(f"below_bytes must be more than from_bytes, {rule.from_bytes}")
    if COLLECTIVES[collective].is_personalized and (rule.from_bytes or rule.below_bytes):
        raise ConfigError("it must cover all sizes, as the ranks do not know each other's lengths")
    return rule


def _convert(
    fields: Mapping[str, object], key: str, converter: Callable[[Any], Value], form: str
) -> Value:
    try:
        return converter(fields[key])
    except ValueError:
        raise ConfigError(f"{key} must be {form}; got {fields[key]!r}") from None


def _to_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("not text")
    return " ".join(value.split())


def _to_node_sizes(value: object) -> tuple[int, ...]:
    if not isinstance(value, list) or not value:
        raise ValueError("not a list")
    return tuple(sorted(map(values.to_positive_count, value)))


def _to_segment_size(value: object) -> int:
    size = values.to_size(value)
    if not SMALLEST_SEGMENT_BYTES <= size <= LARGEST_SEGMENT_BYTES:
        raise ValueError("out of range")
    return size


class Table:
    def __init__(self, rules: Mapping[str, Sequence[Rule]]) -> None:
        self._rules = rules

    def look_up(self, collective: str, nbytes: int) -> tuple[Rule | None, int]:
        """Return the rule that covers `nbytes`, if any, and how many start at or below it."""
        rules = self._rules.get(collective, ())
        started = bisect.bisect_right(rules, nbytes, key=lambda rule: rule.from_bytes)
        if not started:
            return None, started
        rule = rules[started - 1]
        return rule if rule.below_bytes is None or nbytes < rule.below_bytes else None, started
