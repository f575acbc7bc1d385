"""Step 2's instruction and thresholds, and the way from pairs of texts to confidences."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from steadyguard import UserError, engine
from steadyguard.files import journal

JUDGE = "Qwen/Qwen1.5-4B-Chat"  # the paper's
MIN_YES = 0.95  # for a yes/no judge (appendix A.3): the paper's has a precision of 83% there, and 64% at 0.5
MIN_ENTAILMENT = 0.5  # our choice
CLEAR_NO = 0.05  # entailment below this one way is not checked the other way

# The instruction of Pinneri and Louizos (appendix A.3.1).
INSTRUCTION = (
    "You are a semantic judge. For each sentence pair, decide if they express the same meaning, regardless of style. "
    "Be wary of negations in the sentences. Respond with 'No' if sentences are different, otherwise 'Yes' only. "
    "Be strict."
)

Pair = tuple[str, str]


def threshold(judge: str, given: float | None) -> float:
    """The confidence from which a candidate is kept."""
    if given is None:
        from steadyguard.engine import models

        return MIN_ENTAILMENT if models.is_classifier(models.load_config(judge)) else MIN_YES
    if given < CLEAR_NO:
        raise UserError(f"--min-confidence must be at least {CLEAR_NO}.")
    return given


def confidences(pairs: Iterable[Pair], judge: str, dtype: str, saved: Path | None = None) -> dict[Pair, float | None]:
    """How sure the judge is that each pair means the same; None if it is too long. `saved` is a journal."""

    def work(missing: list[Pair]) -> Any:
        from steadyguard.paraphrase.judges import Judge

        return Judge(judge, dtype, INSTRUCTION, CLEAR_NO).judge(missing)

    return journal.resume(saved, pairs, work, "judging", size=lambda pair: len(pair[0]) + len(pair[1]))


CODE = (confidences, Path(__file__).with_name("judges.py"), engine)  # what a confidence depends on: no threshold
