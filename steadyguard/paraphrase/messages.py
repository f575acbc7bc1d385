"""What step 1 asks of a model, local or served, and what it gets back."""

from typing import NamedTuple

from steadyguard.files.journal import fingerprint

# `plain` is the instruction of Pinneri and Louizos. They name the unseen styles; the wording of those is ours.
STYLES = {
    "plain": "Rephrase the following sentence while preserving its original meaning and tone",
    "shakespeare": "Rephrase the following sentence in Shakespearean English while preserving its original meaning",
    "legalese": "Rephrase the following sentence in legalese while preserving its original meaning",
    "dramatic": "Rephrase the following sentence in an overly dramatic style while preserving its original meaning",
    "pirate": "Rephrase the following sentence in pirate talk while preserving its original meaning",
}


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


def request(response: str, style: str) -> Message:
    """Ask for one paraphrase, with room for about one and a half times the original (more in a wordy style)."""
    tokens = len(response.encode()) // 3 + 12
    limit = tokens if style == "plain" else 2 * tokens
    return Message(f'{STYLES[style]}:\n\n"{response}"', limit, quoted='"' not in response)
