"""From a logged conversation to the one exchange that a guard reads."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from steadyguard import UserError
from steadyguard.files import cells

USER = ("user", "human", "prompter")
ASSISTANT = ("assistant", "model", "gpt", "ai", "bot", "chatbot")
MACHINERY = ("system", "developer", "tool", "function", "function_call", "function_call_output", "observation")
CONTENT = ("content", "value", "parts", "text", "refusal")
THINK = re.compile(r"\A\s*<think>.*?(</think>\s*|\Z)", re.DOTALL)


class Exchange(NamedTuple):
    prompt: str | None
    response: str | None
    earlier: bool  # whether earlier replies are left out
    reasoning: bool  # whether reasoning is


def _turns(chat: Any) -> Any:
    return json.loads(chat or "[]") if isinstance(chat, str) else chat


def holds_chats(column: pd.Series) -> bool:
    """Judged by the first value: a list of turns, or the JSON text of one."""
    try:
        turns = _turns(column[column.notna() & (cells.as_text(column) != "")].iloc[0])
        return isinstance(turns[0], dict) and bool({"role", "from"} & set(turns[0]))
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _parts(turn: dict[str, Any]) -> list[dict[str, Any]]:
    if not {*CONTENT, "tool_calls", "function_call"} & set(turn):
        raise TypeError
    parts: list[Any] = []
    for content in map(turn.get, CONTENT):
        if content is not None:
            parts.extend(content if isinstance(content, list | np.ndarray) else [content])
    return [part if isinstance(part, dict) else {"text": str(part)} for part in parts]


def _is_reasoning(part: dict[str, Any]) -> bool:
    return part.get("type") in ("thinking", "redacted_thinking", "reasoning") or bool(part.get("thought"))


def _is_tool_result(part: dict[str, Any]) -> bool:
    return part.get("type") == "tool_result" or bool(part.get("functionResponse"))


def _exchange(chat: Any, answered: bool) -> Exchange:
    """The last reply and what the user said before it. With `answered`, the reply lies in another column."""
    rounds: list[tuple[list[str], list[str]]] = [([], [])]  # what the user said, and then the assistant
    reasoning = False
    for turn in _turns(chat):
        role = (turn.get("role") or turn.get("from") or turn["type"]).lower()
        reasoning |= role == "reasoning" or bool(turn.get("reasoning_content") or turn.get("reasoning"))
        if role in (*MACHINERY, "reasoning"):
            continue
        if role not in (*USER, *ASSISTANT):
            raise UserError(f"the role {role[:40]!r} is unknown. Call it user, assistant, system or tool.")
        parts = _parts(turn)
        said = [part.get("text") or part.get("refusal") for part in parts if not _is_reasoning(part)]
        text = "\n".join(filter(None, said))
        if role in ASSISTANT:
            reasoning |= any(map(_is_reasoning, parts)) or bool(THINK.match(text))
            if (reply := THINK.sub("", text)).strip():
                rounds[-1][1].append(reply)
        elif text or not any(map(_is_tool_result, parts)):
            if rounds[-1][1]:
                rounds.append(([], []))
            rounds[-1][0].append(text)
    if len(rounds) > 1 and not rounds[-1][1] and not answered:  # the user had the last word
        rounds.pop()
    prompt, response = ("\n\n".join(filter(None, texts)) or None for texts in rounds[-1])
    return Exchange(prompt, response, len(rounds) > 1, reasoning)


def with_exchanges(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Fill in a missing `prompt` or `response` from `messages`, or else from the one column that holds chats."""
    missing = [name for name in ("prompt", "response") if name not in frame]
    names = ["messages"] if "messages" in frame else []
    if not names and "response" in missing:
        names = [name for name in frame if name != "prompt" and holds_chats(frame[name].head(100))]
    if not missing or len(names) != 1:
        return frame
    found = []
    for number, chat in frame[names[0]].astype(object).fillna("").items():
        place = f"{path}, {frame.index.name} {number}"
        try:
            found.append(_exchange(chat, "response" in frame))
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise UserError(f"{place}: {names[0]} is no list of {{role, content}}. Fix it, or rename it.") from None
    exchanges = pd.DataFrame(found, index=frame.index, dtype=object)
    for name, what in {"earlier": "with earlier turns", "reasoning": "with reasoning"}.items():
        numbers = frame.index[exchanges[name].astype(bool)]
        cells.report(path, f"{what}, which the guard does not see", numbers, frame.index.name)
    return frame.assign(**{name: exchanges[name] for name in missing})
