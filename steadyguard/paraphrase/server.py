"""Have an OpenAI-compatible server (vLLM, llama.cpp, Ollama) answer messages."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from steadyguard import UserError
from steadyguard.files.jobs import fingerprint
from steadyguard.paraphrase.messages import Message, Reply

CONCURRENCY, RETRIES = 16, 5


class Server:
    def __init__(self, url: str, model: str, temperature: float, seed: int) -> None:
        try:
            import openai
        except ImportError:
            raise UserError("--server needs the OpenAI client: pip install openai") from None
        self.url, self.model, self.temperature, self.seed = url, model, temperature, seed
        # A variable of our own, so that a key meant for OpenAI never goes to another server.
        self.client = openai.OpenAI(
            base_url=url, api_key=os.environ.get("STEADYGUARD_API_KEY", "none"), max_retries=RETRIES
        )

    def answer(self, messages: Sequence[Message], count: int, done: set[str]) -> Iterator[dict[str, list[Reply]]]:
        """`count` replies to each message whose key is not in `done`, message by message."""
        todo = [message for message in messages if message.key not in done]
        pool = ThreadPoolExecutor(CONCURRENCY)
        try:
            for start in range(0, len(todo), 256):
                chunk = todo[start : start + 256]
                # One request a reply: not every server honours `n`.
                for message, replies in zip(chunk, [pool.map(partial(self._reply, m), range(count)) for m in chunk]):
                    yield {message.key: list(replies)}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _reply(self, message: Message, number: int) -> Reply:
        import openai

        try:
            choice = self.client.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": message.text}],
                max_tokens=message.limit,
                temperature=self.temperature,
                seed=int(fingerprint([self.seed, message.key, number])[:7], 16),
            ).choices[0]
        except openai.APIError as error:
            if isinstance(error, openai.BadRequestError) and "context" in str(error):
                return Reply("", False)  # this message is too long for the server; the others may not be
            raise UserError(
                f"{self.url} failed: {str(error)[:200]} Check the URL (it usually ends in /v1), --model and "
                "STEADYGUARD_API_KEY. The same command resumes."
            ) from error
        text = (choice.message.content or "").strip()
        if message.quoted and text.count('"') == 2 and text.endswith('"'):
            text = text.split('"')[1].strip()
        return Reply(text, choice.finish_reason == "stop")
