"""Have an OpenAI-compatible server (vLLM, llama.cpp, Ollama) answer messages."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import Any

from steadyguard import UserError
from steadyguard.engine.client import Client, Refused, concurrently
from steadyguard.files.journal import fingerprint
from steadyguard.paraphrase.messages import Message, Reply

PROBE = Message("Reply with the one word: ready", 64)
NO_THINKING = ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"})
THINKING_TOKENS = 2048  # added to each limit, for a model that thinks whatever it is told


class Server:
    def __init__(self, url: str, model: str, temperature: float, seed: int) -> None:
        self.client, self.temperature, self.seed = Client(url, model), temperature, seed
        self.switch: dict[str, Any] = {}
        self.room = 0
        self.refusals: dict[Message, str] = {}
        if self._thinks({}):
            self._stop_thinking()

    def _thinks(self, switch: dict[str, Any]) -> bool:
        choice = self._chat(PROBE, temperature=0, **switch)
        said = choice["message"]
        thought = said.get("reasoning_content") or said.get("reasoning") or "think>" in (said.get("content") or "")
        return bool(thought) or choice.get("finish_reason") == "length"

    def _stop_thinking(self) -> None:
        """Thoughts would use up a reply's tokens. Servers differ in how they are turned off, if they can be."""
        for switch in NO_THINKING:
            with suppress(Refused):
                if not self._thinks(switch):
                    self.switch = switch
                    return
        self.room = THINKING_TOKENS
        print(f"{self.client.model} thinks before it answers, so each reply gets {self.room:,} more tokens.")

    def answer(self, messages: Sequence[Message], count: int) -> Iterator[dict[str, list[Reply] | None]]:
        """`count` replies to each message, by its key; None where no reply holds any text."""
        self.refusals.clear()
        # One request a reply: not every server honours `n`.
        stream = concurrently(lambda task: self._reply(*task), product(messages, range(count)))
        for message in messages:
            replies = list(islice(stream, count))
            yield {message.key: replies if any(reply.text for reply in replies) else None}
        if self.refusals:
            reason = next(iter(self.refusals.values()))
            print(f"The server refused {len(self.refusals):,} of {len(messages):,} texts. One reason: {reason}")

    def _reply(self, message: Message, number: int) -> Reply:
        seed = int(fingerprint([self.seed, message.key, number])[:7], 16)
        try:
            choice = self._chat(message, temperature=self.temperature, seed=seed, **self.switch)
        except Refused as error:
            self._chat(PROBE, **self.switch)  # if this fails too, the fault is not this text's, and the run stops
            self.refusals[message] = error.reason
            return Reply("", False)
        whole = choice.get("finish_reason") == "stop"
        if self.room and not whole:  # this may be a thought, with no tag if the chat template opened it
            return Reply("", False)
        text = (choice["message"].get("content") or "").rpartition("</think>")[2]
        text = re.sub(r"(?s)<think>.*", "", text).strip()
        if message.quoted and text.count('"') == 2 and text.endswith('"'):
            text = text.split('"')[1].strip()
        return Reply(text, whole)

    def _chat(self, message: Message, **options: Any) -> dict[str, Any]:
        turns = [{"role": "user", "content": message.text}]
        choice = self.client.choice(
            "/chat/completions", messages=turns, max_tokens=message.limit + self.room, **options
        )
        said = choice.get("message")
        if not isinstance(said, dict) or not isinstance(said.get("content"), str | None):
            raise UserError(f"{self.client.url} sent a reply with no plain text message. Is it OpenAI-compatible?")
        return choice
