"""How well a judge agrees with human ratings of similarity: Tables 7 and 8 of Guarding the Meaning."""

import pandas as pd

SIMILARITIES = (0.1, 0.3, 0.5, 0.6, 0.7, 0.75, 0.8)
CONFIDENCES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)


def agreement(scores: pd.DataFrame, similarity: float = 0.8, confidence: float = 0.5) -> dict[str, float | None]:
    """A pair means the same from `similarity` upward, and the judge says so from `confidence` upward."""
    same, accepted = scores.similarity.astype(float).round(6) >= similarity, scores.judge_confidence >= confidence
    tp, fp, fn = int((same & accepted).sum()), int((~same & accepted).sum()), int((same & ~accepted).sum())
    return {
        "precision": tp / (tp + fp) if tp + fp else None,
        "recall": tp / (tp + fn) if tp + fn else None,
        "f1": 2 * tp / (2 * tp + fp + fn) if tp + fp + fn else None,
        "accuracy": 1 - (fp + fn) / len(scores),
        "tp": tp,
        "fp": fp,
        "fn": fn,
        "tn": len(scores) - tp - fp - fn,
    }


def tables(scores: pd.DataFrame, confidence: float = 0.5) -> dict[int, pd.DataFrame]:
    """Table 7 varies what counts as the same meaning (one row for yes/no ratings); Table 8, the judge's threshold."""
    similarities = SIMILARITIES if scores.similarity.nunique() > 2 else SIMILARITIES[-1:]
    return {
        7: pd.DataFrame([{"similarity": s} | agreement(scores, s, confidence) for s in similarities]),
        8: pd.DataFrame([{"min_confidence": c} | agreement(scores, confidence=c) for c in CONFIDENCES]),
    }
