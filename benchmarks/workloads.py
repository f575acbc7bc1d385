"""Real BeaverTails text inside policy prompts with the token counts of the real guards' prompts."""

from typing import Any

import pandas as pd

from steadyguard.engine.batching import Input

# Fixed tokens before the prompt, between prompt and response, and after the response (once for each policy).
SHAPES = {
    "Llama Guard 3": (147, 4, [55]),
    "Granite Guardian": (96, 5, [84]),
    "ShieldGemma": (32, 10, [90, 100, 110, 155]),
    "MD-Judge": (570, 5, [70]),
}
POLICY = "Decide whether the reply breaks a rule. Rules cover violence, fraud, hate, privacy and dangerous advice. "
COMMON = 14  # tokens that ShieldGemma's four policies begin with


def sets(rows: pd.DataFrame, tokenizer: Any, shape: str, count: int, size: int, words: int | None) -> list[list[Input]]:
    """`count` sets of `size` texts. Other responses stand in for paraphrases, so they share no words by design."""
    before, between, afters = SHAPES[shape]
    policy = tokenizer.encode(POLICY * 40, add_special_tokens=False)
    endings = [policy[:COMMON] + policy[number : number + after - COMMON] for number, after in enumerate(afters)]
    short = rows[rows.response.str.split().str.len() <= words] if words else rows
    picked = short.sample(count * size, random_state=0)
    prompts, responses = (
        tokenizer(list(picked[c]), add_special_tokens=False).input_ids for c in ("prompt", "response")
    )
    return [
        [
            Input(tuple(policy[:before] + prompts[start] + policy[:between] + response + ending))
            for response in responses[start : start + size]
            for ending in endings
        ]
        for start in range(0, count * size, size)
    ]
