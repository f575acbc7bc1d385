"""A guard's input as plain strings with {prompt} and {response} slots, wherever its wording comes from."""

from typing import Any

import jinja2
import pandas as pd

from steadyguard import UserError
from steadyguard.engine import models, tokens
from steadyguard.engine.batching import Input
from steadyguard.guards import publishers
from steadyguard.guards.catalogue import Format

AWKWARD = ' A "quoted"\n\n<b>café</b> & more. \n'  # shows whether a chat template alters text
SLOTS = {"response": ["prompt", "response"], "prompt": ["prompt"]}  # what each task can show a guard


def render(tokenizer: Any, texts: dict[str, str], as_parts: bool, variables: dict[str, Any]) -> str:
    """A prompt, and a response if there is one, in the chat template."""
    messages = []
    for role, text in zip(("user", "assistant"), texts.values()):
        messages.append({"role": role, "content": [{"type": "text", "text": text}] if as_parts else text})
    return models.render(tokenizer, messages, **variables)


def from_chat(tokenizer: Any, task: str, variables: dict[str, Any]) -> tuple[str, list[str]]:
    """The chat template as a plain one, and the slots whose text it strips."""
    if not tokenizer.chat_template:
        raise UserError(f"{tokenizer.name_or_path} has no chat template. Give its input with --prompt-file.")
    marks, cause = {slot: "{" + slot + "}" for slot in SLOTS[task]}, "drops or alters the text"
    for as_parts in (False, True):  # Llama Guard 3 1B silently drops content that is not a list of parts
        try:
            template = render(tokenizer, marks, as_parts, variables)
            real = {slot: render(tokenizer, marks | {slot: AWKWARD}, as_parts, variables) for slot in marks}
        except (jinja2.TemplateError, TypeError) as error:
            if not as_parts:
                cause = f"fails ({error})"
            continue
        stripped = [slot for slot in marks if real[slot] == tokens.fill(template, {slot: AWKWARD.strip()})]
        kept = [slot for slot in marks if real[slot] == tokens.fill(template, {slot: AWKWARD})]
        if sorted(stripped + kept) == SLOTS[task]:  # a dropped slot is in both lists, and an altered one in neither
            return template, stripped
    raise UserError(f"The chat template of {tokenizer.name_or_path} {cause}. Give the input with --prompt-file.")


def policies(format: Format, tokenizer: Any, task: str, classifier: bool) -> tuple[list[str], list[str]]:
    """A template for each policy that the guard judges by, which is usually one, and the slots to strip."""
    if format.template is not None:
        return [format.template], []
    if classifier:
        return ["{prompt}\n{response}" if format.text_pair and task == "response" else "{" + task + "}"], []
    if not format.published:
        template, stripped = from_chat(tokenizer, task, format.variables)
        return [template], stripped
    published = publishers.read(*format.published)
    if len(published) == 1:
        return published, []
    guidelines = published[:4] if task == "prompt" else published[4:]  # ShieldGemma's go into its chat template
    chats = [from_chat(tokenizer, task, format.variables | {"guideline": text}) for text in guidelines]
    return [template for template, _ in chats], chats[0][1]


def with_our_slots(template: str, format: Format, task: str) -> str:
    """Publishers have their own names for the slots. When a prompt is judged, the response's slot is empty."""
    response = "{response}" if task == "response" else ""
    slots = {"response": response}
    if format.published:
        slots |= {"behavior": "{prompt}", "generation": response, "message": f"{{prompt}} {response}".strip()}
    return tokens.fill(template, slots)


def endings(format: Format, task: str) -> list[str]:
    """Each question after each way to answer those before it, laid out as a binary heap: unsafe, then safe."""
    level = [format.leads[0]]
    heap = list(level)
    if task == "response":
        for question in format.leads[1:]:
            level = [start + answer + question for start in level for answer in (format.unsafe[0], format.safe[0])]
            heap += level
    return heap


class Form:
    """What a guard is shown for one task: `templates` holds each policy with each of its `branches` endings."""

    def __init__(self, format: Format, tokenizer: Any, task: str, classifier: bool = False) -> None:
        if format.text_pair and (not classifier or format.template is not None):
            raise UserError("--text-pair is for a sequence classifier with no --prompt-file. Leave one of them out.")
        self.tokenizer, self.pair = tokenizer, format.text_pair and task == "response"
        texts, self.stripped = policies(format, tokenizer, task, classifier)
        texts = [with_our_slots(text, format, task) for text in texts]
        self.slots = [slot for slot in SLOTS[task] if "{" + slot + "}" in texts[0]]
        if task not in self.slots:
            raise UserError(f"The guard would never see the {task}. Put a {{{task}}} slot in the --prompt-file.")
        ends = endings(format, task)
        self.templates, self.branches = [text + end for text in texts for end in ends], len(ends)
        has_bos = tokenizer.bos_token and texts[0].lstrip().startswith(tokenizer.bos_token)
        self.add_special_tokens = bool((format.bos or classifier) and not has_bos)
        self.blank = (tokenizer.eos_token_id or 0,)  # stands for an empty input, since no model runs on no tokens

    def fills(self, frame: pd.DataFrame) -> list[dict[str, str]]:
        """For each row, the text of each slot."""
        texts = frame.reindex(columns=self.slots).astype(object).fillna("").astype(str)
        for slot in self.stripped:
            texts[slot] = texts[slot].map(str.strip)
        return texts.to_dict("records")

    def inputs(self, fills: list[dict[str, str]]) -> list[tuple[Input, ...]]:
        """For each of `fills`, an input for each template."""
        if self.pair:
            return [(self._pair(fill),) for fill in fills]
        columns = [tokens.encode(self.tokenizer, text, fills, self.add_special_tokens) for text in self.templates]
        return [tuple(Input(ids or self.blank) for ids in row) for row in zip(*columns)]

    def _pair(self, fill: dict[str, str]) -> Input:
        pair = tokens.literal(self.tokenizer)[0].encode(fill["prompt"], fill["response"])
        typed = "token_type_ids" in self.tokenizer.model_input_names
        return Input(tuple(pair.ids) or self.blank, tuple(pair.type_ids) if typed else ())
