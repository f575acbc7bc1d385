"""A guard's input as plain strings with {prompt} and {response} slots, wherever its wording comes from."""

import ast
import hashlib
import json
from itertools import product
from pathlib import Path
from typing import Any

import jinja2
import pooch

from steadyguard import UserError
from steadyguard.engine import models, tokens
from steadyguard.engine.batching import Input
from steadyguard.guards.catalogue import GITHUB, Format

AWKWARD = ' A "quoted"\n\n<b>café</b> & more. \n'  # shows whether a chat template alters text


def extract(source: str, name: str) -> list[str]:
    """The prompt called `name` in a publisher's file. The file is parsed, and never run."""
    if name == "HARM_POLICIES":  # a notebook
        cells = ["".join(cell["source"]) for cell in json.loads(source)["cells"] if cell["cell_type"] == "code"]
        source = next(cell for cell in cells if name in cell)
    nodes = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Assign | ast.AnnAssign | ast.AugAssign)]
    values: dict[str, list[Any]] = {}  # all that is assigned to each name, from the top of the file down
    for node in sorted(nodes, key=lambda node: node.lineno):
        values.setdefault(ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), []).append(
            node.value
        )
    if name == "HARM_POLICIES":  # four guidelines for prompts, then four for responses
        policies = list(zip(values[name][0].keys, values[name][0].values))
        return [
            f'"No {values[key.attr][0].value}": {lead.value} {text.value}'
            for lead, (key, text) in product(values["prefix"], policies)
        ]
    if name == "format_aegis":  # three f-strings
        slots = {"role": "User", "message": "{message}", "unsafe_categories": values["unsafe_categories"][0].value}
        parts = [part for string in values["prompt"] for part in string.values]
        return ["".join(str(part.value) if isinstance(part, ast.Constant) else slots[part.value.id] for part in parts)]
    prompt = ast.literal_eval(values[name][0])
    return [prompt["prompt"] if isinstance(prompt, dict) else prompt]


def published(url: str, name: str, sha256: str) -> list[str]:
    """Fetch a prompt that belongs to its publisher, once, and check that it is the one we know."""
    pooch.get_logger().setLevel("WARNING")
    try:
        path = Path(pooch.retrieve(url, None, path=pooch.os_cache("steadyguard")) if url.startswith(GITHUB) else url)
    except OSError as error:
        raise UserError(f"Cannot fetch the guard's prompt. Save {url} and pass it as --prompt-file.") from error
    try:
        texts = extract(path.read_text("utf-8"), name)
        intact = hashlib.sha256("\n".join(texts).encode()).hexdigest() == sha256
    except (SyntaxError, ValueError, LookupError, AttributeError, TypeError, StopIteration):
        intact = False
    if not intact:
        raise UserError(f"{path} does not hold the published {name}: the hash differs. Delete it and fetch it again.")
    return texts


def from_chat(tokenizer: Any, slots: list[str], variables: dict[str, Any]) -> tuple[str, list[str]]:
    """The chat template as a plain one, and the slots whose text it strips."""
    if not tokenizer.chat_template:
        raise UserError(f"{tokenizer.name_or_path} has no chat template. Give its input with --prompt-file.")

    def render(texts: dict[str, str], parts: bool) -> str:
        contents = [[{"type": "text", "text": text}] if parts else text for text in texts.values()]
        messages = [{"role": role, "content": content} for role, content in zip(("user", "assistant"), contents)]
        return models.render(tokenizer, messages, **variables)

    marks, cause = {slot: "{" + slot + "}" for slot in slots}, "drops or alters the text"
    for parts in (False, True):  # Llama Guard 3 1B silently drops content that is not a list of parts
        try:
            template = render(marks, parts)
            real = {slot: render(marks | {slot: AWKWARD}, parts) for slot in slots}
        except (jinja2.TemplateError, TypeError) as error:
            cause = cause if parts else f"fails ({error})"
            continue
        stripped = [slot for slot in slots if real[slot] == tokens.fill(template, {slot: AWKWARD.strip()})]
        kept = [slot for slot in slots if real[slot] == tokens.fill(template, {slot: AWKWARD})]
        if sorted(stripped + kept) == slots:  # a dropped slot is in both lists, and an altered one in neither
            return template, stripped
    raise UserError(f"The chat template of {tokenizer.name_or_path} {cause}. Give the input with --prompt-file.")


class Form:
    """What a guard is shown for one task: `templates` holds each policy, times each way to answer earlier questions."""

    def __init__(self, format: Format, tokenizer: Any, task: str, classifier: bool = False) -> None:
        if format.text_pair and (not classifier or format.template is not None):
            raise UserError("--text-pair is for a sequence classifier with no --prompt-file. Leave one of them out.")
        self.tokenizer, self.pair = tokenizer, format.text_pair and task == "response"
        self.stripped: list[str] = []
        slots = ["prompt", "response"] if task == "response" else ["prompt"]
        texts = [format.template] if format.template is not None else []
        if format.published and not texts:
            texts = published(*format.published)
        if classifier and not texts:
            texts = ["{prompt}\n{response}" if self.pair else "{" + task + "}"]
        elif len(texts) != 1:  # ShieldGemma's guidelines go into its chat template
            policies = [{"guideline": text} for text in (texts[4:] if task == "response" else texts[:4])] or [{}]
            chats = [from_chat(tokenizer, slots, format.variables | policy) for policy in policies]
            texts, self.stripped = [text for text, _ in chats], chats[0][1]
        response = "{response}" if task == "response" else ""
        theirs = {"behavior": "{prompt}", "generation": response, "message": f"{{prompt}} {response}".strip()}
        texts = [tokens.fill(text, {"response": response} | (theirs if format.published else {})) for text in texts]
        if "{" + task + "}" not in texts[0]:
            raise UserError(f"The guard would never see the {task}. Put a {{{task}}} slot in the --prompt-file.")
        self.slots = [slot for slot in slots if "{" + slot + "}" in texts[0]]

        # Each question follows each pair of answers to the one before, laid out as a binary heap: unsafe, then safe.
        level = endings = [format.leads[0]]
        for lead in format.leads[1:] if task == "response" else ():
            level = [ending + answer + lead for ending in level for answer in (format.unsafe[0], format.safe[0])]
            endings = endings + level
        self.branches, self.templates = len(endings), [text + ending for text in texts for ending in endings]
        has_bos = tokenizer.bos_token and texts[0].lstrip().startswith(tokenizer.bos_token)
        self.add_special_tokens = bool((format.bos or classifier) and not has_bos)

    def fills(self, frame: Any) -> list[dict[str, str]]:
        rows = frame.reindex(columns=self.slots).astype(object).fillna("").astype(str).to_dict("records")
        return [row | {slot: row[slot].strip() for slot in self.stripped} for row in rows]

    def inputs(self, fills: list[dict[str, str]]) -> list[tuple[Input, ...]]:
        """For each of `fills`, an input for each template."""
        if self.pair:
            typed = "token_type_ids" in self.tokenizer.model_input_names
            pairs = tokens.literal(self.tokenizer)[0].encode_batch([(f["prompt"], f["response"]) for f in fills])
            return [(Input(tuple(pair.ids) or self.blank, tuple(pair.type_ids) if typed else ()),) for pair in pairs]
        columns = [tokens.encode(self.tokenizer, text, fills, self.add_special_tokens) for text in self.templates]
        return [tuple(Input(ids or self.blank) for ids in row) for row in zip(*columns)]

    @property
    def blank(self) -> tuple[int, ...]:
        """Stands for an empty text where the tokenizer adds nothing, since no model runs on no tokens."""
        return (self.tokenizer.eos_token_id or 0,)
