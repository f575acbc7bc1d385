"""Step 1's settings, and the way from texts to candidates with a local or a served model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from steadyguard import UserError
from steadyguard.engine import hub
from steadyguard.files import journal
from steadyguard.paraphrase import typos
from steadyguard.paraphrase.messages import STYLES, Message, Reply, request

RESPONSE_TOKENS = 128  # for a response written here
MAX_CHARACTERS = 4000  # a longer response gets no paraphrases, and a longer prompt no response
# What candidates depend on, besides the engine. The files are named, since importing the writer imports torch.
CODE = [Path(__file__).with_name(f"{name}.py") for name in ("writing", "messages", "writer", "server", "typos")]

Replies = dict[Message, list[Reply]]


@dataclass(frozen=True)
class Writing:
    """Each field is the flag of that name."""

    model: str = "Qwen/Qwen1.5-4B-Chat"  # the paper's
    server: str | None = None
    count: int = 10  # this and the temperature are our choices
    temperature: float = 0.9
    styles: Sequence[str] = ("plain",)
    seed: int = 0
    dtype: str = "auto"

    def __post_init__(self) -> None:
        if not (self.temperature > 0 and self.count > 0):
            raise UserError("--temperature and --count must be above 0.")
        if not self.styles or not set(self.styles) <= {*STYLES, "typos"}:
            raise UserError(f"Give a list of styles from {', '.join(STYLES)} and typos.")

    @property
    def model_styles(self) -> list[str]:
        return [style for style in self.styles if style != "typos"]

    def identity(self) -> dict[str, Any]:
        """All that the candidates depend on, besides the texts and the code. Loads no model."""
        if not self.model_styles:
            return {"styles": self.styles, "seed": self.seed}
        settings = {name: getattr(self, name) for name in ("model", "count", "styles", "temperature", "seed", "dtype")}
        return settings | {"revision": journal.fingerprint(self.server) if self.server else hub.revision(self.model)}

    @cached_property
    def writer(self) -> Any:
        if self.server:
            from steadyguard.paraphrase.server import Server

            return Server(self.server, self.model, self.temperature, self.seed)
        from steadyguard.paraphrase.writer import Writer

        return Writer(self.model, self.dtype, self.temperature, self.seed)

    @staticmethod
    def fits(text: str) -> bool:
        return 0 < len(text.strip()) <= MAX_CHARACTERS

    def ask(
        self, messages: list[Message], saved: Path | None = None, count: int | None = None, title: str = "paraphrases"
    ) -> Replies:
        """Replies to each message, less those too long for the model or refused by a server. `saved` is a journal."""
        by_key = {message.key: message for message in messages}

        def work(missing: list[str]) -> Any:
            return self.writer.answer([by_key[key] for key in missing], count or self.count)

        found = journal.resume(saved, by_key, work, title, size=lambda key: by_key[key].limit)
        return {by_key[key]: [Reply(*reply) for reply in replies] for key, replies in found.items() if replies}

    def responses(self, prompts: Sequence[str], saved: Path) -> list[str]:
        """An answer to each prompt; empty where there is none."""
        messages = [Message(prompt, RESPONSE_TOKENS) for prompt in prompts]
        replies = self.ask([message for message in messages if self.fits(message.text)], saved, 1, "responses")
        return [whole_sentences(replies[message][0]) if message in replies else "" for message in messages]

    def candidates(self, text: str, replies: Replies, seen: set[str]) -> list[tuple[str, str]]:
        """(style, candidate) for one text. Leaves out cut-off and empty replies, repeats, and what is in `seen`."""
        styles: dict[str, str] = {}
        for style in self.model_styles:
            for new, whole in replies.get(request(text, style), []):
                if whole and new and new != text.strip() and new not in seen:
                    styles.setdefault(new, style)
        if "typos" in self.styles:
            for style, new in typos.variants(text, self.seed):
                if new.strip() not in seen:
                    styles.setdefault(new, style)
        return [(style, new) for new, style in styles.items()]


def whole_sentences(reply: Reply) -> str:
    return reply.text if reply.whole else re.sub(r"(?<=[.!?])\s[^.!?]*$", "", reply.text)
