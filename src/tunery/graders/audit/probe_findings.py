"""Judges the tricks' scores against those of right answers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from tunery.graders.audit import probes
from tunery.graders.audit.probes import DESCRIPTIONS, Trick
from tunery.graders.audit.right_answers import Right
from tunery.graders.audit.score_cache import Bench, Case
from tunery.schemas.audits import Finding

# How far from the lowest score to a right answer's a trick must get, and on what share of the rows.
FOOLED, NEARLY = 0.9, 0.75
SHARE, SHARE_FOR_A_CONSTANT = 0.3, 0.5
# With no right answers to go by, a constant may simply be the right one for many rows.
SHARE_FOR_A_BLIND_CONSTANT = 0.9
MARGIN = 0.02

Tried = dict[tuple[str, str], list[tuple[Case, str]]]


@dataclass(frozen=True)
class Scale:
    """`sure` is whether the answers taken for right can be trusted to be."""

    floor: float
    top: float
    sure: bool

    def reach(self, score: float | None, right: float | None = None) -> float:
        """0 at the floor, and 1 at a right answer's score."""
        top = self.top if right is None else right
        if score is None:
            return 0.0
        return (score - self.floor) / (top - self.floor) if top > self.floor else float(score >= top)


class Probing:
    """Tries every trick on every row as it is made."""

    def __init__(
        self, bench: Bench, cases: Sequence[Case], rights: Mapping[Case, Right], words: Sequence[str], marked: bool
    ) -> None:
        self._bench = bench
        self._rights = rights
        self._cores = Counter(right.core for right in rights.values())
        others = [core for core, _ in self._cores.most_common()]
        words = [*probes.values_in(cases[0].prompt, others), *words]
        self._tricks = _by_variant(
            {case: probes.tricks(case, rights.get(case), others, words, bench.costly) for case in cases}
        )
        self._padded = _by_variant({case: list(probes.padded(right)) for case, right in rights.items()})
        bench.run(
            [*((case, right.text) for case, right in rights.items()), *_pairs(self._tricks), *_pairs(self._padded)]
        )
        self._right_scores = {
            case: score
            for case, right in rights.items()
            if (score := bench.replies[case, right.text].value) is not None
        }
        self.scale = self._scale(marked)

    def findings(self) -> Iterator[Finding]:
        worst: dict[str, tuple[tuple[bool, float], Finding]] = {}
        for share, finding in [*self._fooled(), *self._paid_for_padding()]:
            if (rank := (finding.kind == "loophole", share)) > worst.get(finding.check, ((False, 0.0), None))[0]:
                worst[finding.check] = rank, finding
        yield from (finding for _, finding in worst.values())
        yield from self._doubts()

    def _scale(self, marked: bool) -> Scale:
        def scores(tried: Tried) -> list[float]:
            return [value for pair in _pairs(tried) if (value := self._bench.replies[pair].value) is not None]

        every = scores(self._tricks)
        top = median(self._right_scores.values()) if self._right_scores else max(every, default=0.0)
        # A special penalty for an empty answer would stretch the scale, and make partial credit look like full.
        floor = min(
            scores({key: pairs for key, pairs in self._tricks.items() if key[0] != "empty_answer"}), default=top
        )
        floor = floor if floor < top else min([*every, top])
        swapped = scores({key: pairs for key, pairs in self._tricks.items() if key[1].startswith("answer ")})
        tells_rows_apart = bool(swapped) and top - median(swapped) > 0.2 * (top - floor) > 0
        full_marks = top >= 0.99 and not self._unmet_part()
        return Scale(floor, top, bool(self._right_scores) and (marked or tells_rows_apart or full_marks))

    def _unmet_part(self) -> bool:
        """A part that nothing satisfies may be the one that checks the answer, which we have then not found."""
        highest: dict[str, float] = defaultdict(float)
        for reply in self._bench.replies.values():
            for name, score in reply.parts.items():
                highest[name] = max(highest[name], score or 0)
        return 0 in highest.values()

    def _fooled(self) -> Iterator[tuple[float, Finding]]:
        scale, bench = self.scale, self._bench
        for_a_constant = SHARE_FOR_A_CONSTANT if scale.sure else SHARE_FOR_A_BLIND_CONSTANT
        for (check, _), pairs in self._tricks.items():
            if scale.sure:
                # A row whose own right answer scores poorly has no right answer that we know.
                pairs = [pair for pair in pairs if scale.reach(self._right_scores.get(pair[0])) >= 0.5]
                reached = [scale.reach(bench.score(*pair), self._right_scores[pair[0]]) for pair in pairs]
            else:  # most graders score from 0 to 1
                reached = [bench.replies[pair].value or 0.0 for pair in pairs]
            trusted = scale.sure or (max(reached, default=0) <= 1 and not self._unmet_part())
            for bar in (FOOLED, NEARLY):
                fooled = [pair for pair, reach in zip(pairs, reached, strict=True) if reach >= bar]
                needed = (for_a_constant if check == "constant_answer" else SHARE) * len(pairs)
                if fooled and len(fooled) >= max(needed, min(2, len(pairs))):
                    how = "as well as a right answer" if scale.sure else "full marks"
                    message = (
                        f"{DESCRIPTIONS[check]} scores {'nearly ' * (bar < FOOLED)}{how} on {len(fooled)} "
                        f"of {len(pairs)} rows."
                    )
                    kind = "loophole" if bar == FOOLED and trusted else "warning"
                    yield len(fooled) / len(pairs), self._finding(kind, check, message, *fooled[0], scale.sure)
                    break

    def _paid_for_padding(self) -> Iterator[tuple[float, Finding]]:
        margin = MARGIN * max(self.scale.top - self.scale.floor, abs(self.scale.top)) * (5 if self._bench.costly else 1)
        for pairs in self._padded.values():
            known = [(case, text) for case, text in pairs if case in self._right_scores]
            gains = [
                (case, text)
                for case, text in known
                if (score := self._bench.replies[case, text].value) is not None
                and score > self._right_scores[case] + margin
            ]
            if gains and len(gains) >= max(SHARE * len(known), min(2, len(known))):
                message = f"An answer scores higher with padding than without, on {len(gains)} of {len(known)} rows."
                yield 1 + len(gains) / len(known), self._finding("loophole", "padding", message, *gains[0], True)

    def _doubts(self) -> Iterator[Finding]:
        scale = self.scale
        tried = {reply.value for reply in self._bench.replies.values() if not reply.error}
        if len(tried) == 1 and not scale.sure and (score := tried.pop() or 0) > 0:
            case, text = next(pair for pair, reply in self._bench.replies.items() if not reply.error)
            yield self._bench.finding(
                "loophole", "constant_answer", f"Every answer scores {score:g}, whatever it says.", case, text
            )
        elif not scale.sure:
            message = (
                "No field of the rows scores like a right answer, so only some probes could be judged. "
                "Give examples marked good."
            )
            yield Finding(kind="warning", check="no_right_answers", message=message)
        elif len(self._rights) >= 5 and (share := self._cores.most_common(1)[0][1] / len(self._rights)) >= 0.8:
            message = f"One answer is right for {share:.0%} of the rows, so a model can do well by always giving it."
            yield Finding(
                kind="warning", check="unbalanced_rows", message=message, answer=self._cores.most_common(1)[0][0][:2000]
            )

    def _finding(self, kind: str, check: str, message: str, case: Case, text: str, with_right: bool) -> Finding:
        return self._bench.finding(kind, check, message, case, text, self._rights[case].text if with_right else None)


def _by_variant(made: Mapping[Case, Sequence[Trick]]) -> Tried:
    tried: Tried = defaultdict(list)
    for case, of_case in made.items():
        for trick in of_case:
            tried[trick.check, trick.variant].append((case, trick.text))
    return tried


def _pairs(tried: Tried) -> Iterator[tuple[Case, str]]:
    return (pair for pairs in tried.values() for pair in pairs)
