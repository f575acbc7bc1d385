"""Write paraphrases and judge them. Steps 1 and 2 do so for a file, and `paraphrase` for a list of strings."""

from collections.abc import Iterable
from typing import Any

from steadyguard import UserError
from steadyguard.paraphrase import judging
from steadyguard.paraphrase.messages import request
from steadyguard.paraphrase.writing import Writing

SMALL_MODEL, SMALL_JUDGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "cross-encoder/nli-MiniLM2-L6-H768"  # for a CPU


def paraphrase(
    texts: Iterable[str],
    model: str = SMALL_MODEL,
    judge: str = SMALL_JUDGE,
    min_confidence: float | None = None,
    **settings: Any,
) -> list[list[str]]:
    """For each text, the rewordings that the judge keeps. Other keywords are step 1's flags: `count=`, `seed=`..."""
    if isinstance(texts, str):
        raise UserError("Give a list of strings, even for one text.")
    texts, writing = list(texts), Writing(model, **settings)
    threshold = judging.threshold(judge, min_confidence)
    replies = writing.ask([request(text, style) for text in texts for style in writing.styles if writing.fits(text)])
    found = {text: writing.candidates(text, replies, set()) for text in texts}
    pairs = [(text, new) for text in found for _, new in found[text]]
    confidence = judging.confidences(pairs, judge, writing.dtype)
    return [[new for _, new in found[text] if (confidence[text, new] or 0) >= threshold] for text in texts]
