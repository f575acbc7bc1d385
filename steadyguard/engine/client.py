"""The connection to an OpenAI-compatible server (vLLM, llama.cpp, Ollama): its key, retries and errors."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from steadyguard import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

CONCURRENCY, RETRIES = 16, 5
BUSY = (408, 429, 502, 503, 504)  # these say nothing about the request


class Refused(UserError):
    """The server is up, and answered with an error. The cause may lie in this one request."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class Client:
    def __init__(self, url: str, model: str) -> None:
        try:
            import openai
        except ImportError:
            raise UserError("A server needs the OpenAI client: pip install openai") from None
        self.url, self.model = url, model
        # A variable of our own, so that a key meant for OpenAI never goes to another server.
        key = os.environ.get("STEADYGUARD_API_KEY") or "none"
        self.connection = openai.OpenAI(base_url=url, api_key=key, max_retries=RETRIES)

    def choice(self, path: str, **body: Any) -> dict[str, Any]:
        """The first choice in the reply from `path`, "/chat/completions" or "/completions", as plain JSON."""
        import openai

        try:
            reply = self.connection.post(path, body={"model": self.model, **body}, cast_to=object)
        except openai.APIStatusError as error:
            problem = f"HTTP {error.status_code} {error.response.text}"
            if error.status_code in BUSY:
                raise UserError(self._advice(problem)) from error
            raise Refused(self._advice(problem), _brief(problem)) from error
        except (openai.APIError, ValueError) as error:
            raise UserError(self._advice(error)) from error
        match reply:
            case {"choices": [dict() as choice, *_]} if not (reply.get("error") or choice.get("error")):
                return choice
        raise Refused(self._advice(reply), _brief(reply))

    def _advice(self, problem: object) -> str:
        return (
            f"{self.url} failed: {_brief(problem)}. Check the URL (it usually ends in /v1), the model's name and "
            "STEADYGUARD_API_KEY. The same command resumes."
        )


def _brief(problem: object) -> str:
    """Short, and with no control characters: a server may quote the text that it was sent."""
    return "".join(letter if letter.isprintable() else " " for letter in str(problem)[:200]).rstrip(". ")


def concurrently(ask: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`ask` of each item, in order, with several requests in flight. The first error ends it."""
    pool = ThreadPoolExecutor(CONCURRENCY)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(ask, item))
            if len(pending) > 4 * CONCURRENCY:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
