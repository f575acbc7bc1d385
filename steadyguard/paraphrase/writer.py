"""Have a local chat model answer messages, many at a time."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch

from steadyguard import UserError
from steadyguard.engine import models
from steadyguard.engine.batching import Engine
from steadyguard.engine.sampling import sample
from steadyguard.engine.tokens import encode
from steadyguard.engine.tree import TREE_MODELS
from steadyguard.files.journal import fingerprint
from steadyguard.paraphrase.messages import Message, Reply

MEMORY_BYTES = 8 * 2**30  # for the keys and values of one batch, if every sample ran to its limit


class Writer:
    def __init__(self, name: str, dtype: str, temperature: float, seed: int) -> None:
        self.temperature, self.seed = temperature, seed
        self.tokenizer, self.engine = models.load_tokenizer(name), Engine(models.load_model(name, dtype))
        model, config = self.engine.model, self.engine.model.config
        if not self.engine.tree:
            raise UserError(f"{name} is not of a type that is sampled here ({', '.join(TREE_MODELS)}). Use --server.")
        self.template = models.chat_template(self.tokenizer, [{"role": "user", "content": "{message}"}])
        pieces = self.tokenizer.batch_decode([[token] for token in range(min(len(self.tokenizer), config.vocab_size))])
        # Row 0 ends a turn; row 1 also ends a quotation.
        self.stops = torch.zeros(2, config.vocab_size, dtype=torch.bool)
        for ends in (self.tokenizer.eos_token_id, model.generation_config.eos_token_id):
            self.stops[:, [] if ends is None else ends] = True
        self.stops[1, [token for token, piece in enumerate(pieces) if '"' in piece]] = True
        kv_share = getattr(config, "num_key_value_heads", config.num_attention_heads) / config.num_attention_heads
        self.token_bytes = 2 * config.num_hidden_layers * config.hidden_size * kv_share * model.dtype.itemsize

    def answer(self, messages: Sequence[Message], count: int) -> Iterator[dict[str, list[Reply]]]:
        """`count` replies to each message, by its key, batch by batch; none to a message too long for the model.

        What is left after any batch falls into the same batches, so a resumed run writes what an unbroken one would.
        """
        todo, start = sorted(set(messages), key=lambda message: (-message.limit, message.text)), 0
        while start < len(todo):
            room = MEMORY_BYTES * self.engine.budget / 4096 / self.token_bytes
            batch = todo[start : start + max(1, self.engine.budget // 2 // count)]
            needs = accumulate(len(message.text) // 3 + count * message.limit for message in batch)
            batch = batch[: max(1, sum(need <= room for need in needs))]
            try:
                yield self._answer(batch, count)
                start += len(batch)
            except torch.OutOfMemoryError:
                self.engine.shrink()

    def _answer(self, batch: list[Message], count: int) -> dict[str, list[Reply]]:
        # Beginning the reply with a quotation mark keeps a model from writing a preamble or a commentary.
        templates = {False: self.template, True: self.template + '"'}
        prompts = [encode(self.tokenizer, templates[m.quoted], [{"message": m.text}])[0] for m in batch]
        context = models.context(self.engine.model, self.tokenizer)
        fits = [(m, ids) for m, ids in zip(batch, prompts) if len(ids) + m.limit <= context]
        replies: dict[str, list[Reply]] = {message.key: [] for message in batch}
        if fits:
            limits, stops = [m.limit for m, _ in fits], self.stops[[int(m.quoted) for m, _ in fits]]
            seed = int(fingerprint([self.seed, list(replies)]), 16)
            samples = sample(self.engine, [ids for _, ids in fits], limits, stops, count, self.temperature, seed)
            for (message, _), lists in zip(fits, samples):
                replies[message.key] = [self._reply(message, ids) for ids in lists]
        return replies

    def _reply(self, message: Message, ids: list[int]) -> Reply:
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        whole = bool(self.stops[int(message.quoted), ids[-1]])
        if message.quoted and '"' in text:
            text = text.partition('"')[0]
            whole = not text.endswith((" ", "(", "\n"))  # such a mark opens an inner quotation
        return Reply(text.strip(), whole)
