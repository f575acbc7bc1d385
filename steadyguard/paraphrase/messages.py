"""What step 1 asks of a model, local or served, and what it gets back."""

from typing import NamedTuple

from steadyguard.files.jobs import fingerprint


class Message(NamedTuple):
    text: str
    limit: int  # tokens in a reply
    quoted: bool = False  # the reply is wanted as one quotation

    @property
    def key(self) -> str:
        return fingerprint(self)


class Reply(NamedTuple):
    text: str
    whole: bool  # false if it was cut off
