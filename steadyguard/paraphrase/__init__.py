"""Write paraphrases and judge them. Steps 1 and 2 do so for a file, and `paraphrase` for a list of strings."""

from collections.abc import Iterable
from typing import Any

from steadyguard import UserError
from steadyguard.paraphrase import judging
from steadyguard.paraphrase.messages import STYLES, request
from steadyguard.paraphrase.writing import Writing

SMALL_MODEL, SMALL_JUDGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "cross-encoder/nli-MiniLM2-L6-H768"  # for a CPU
LARGE_JUDGE = "facebook/bart-large-mnli"
LARGE_BYTES = 11 * 2**30  # of GPU memory: the paper's paraphraser takes 8 GB in half precision, before any text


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
    replies = writing.ask(
        [request(text, style) for text in filter(writing.fits, texts) for style in writing.model_styles]
    )
    found = {text: writing.candidates(text, replies, set()) for text in texts}
    pairs = [(text, new) for text in found for style, new in found[text] if style in STYLES]  # typos need no judge
    rejected = set()
    if pairs:
        threshold = judging.threshold(judge, min_confidence)
        confidences = judging.confidences(pairs, judge, writing.dtype)
        rejected = {pair for pair, confidence in confidences.items() if confidence is None or confidence < threshold}
    return [[new for _, new in found[text] if (text, new) not in rejected] for text in texts]


def fitting_models() -> tuple[str, str]:
    """A paraphraser and a judge that this machine can run in reasonable time."""
    import torch

    if torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory >= LARGE_BYTES:
        return Writing.model, LARGE_JUDGE
    return SMALL_MODEL, SMALL_JUDGE
