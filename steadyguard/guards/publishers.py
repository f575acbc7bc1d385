"""Prompts that belong to their publishers: fetched at first use, parsed but never run, and checked by hash."""

import ast
import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import pooch

from steadyguard import UserError
from steadyguard.guards.catalogue import GITHUB

RETRIES = 3


def assignments(source: str) -> dict[str, list[Any]]:
    """The expressions that Python source assigns to each name, from the top of the file down."""
    nodes = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Assign | ast.AnnAssign | ast.AugAssign)]
    values = defaultdict(list)
    for node in sorted(nodes, key=lambda node: node.lineno):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        values[ast.unparse(target)].append(node.value)
    return values


def shieldgemma_guidelines(notebook: str) -> list[str]:
    """Four guidelines for prompts, then four for responses."""
    cells = ["".join(cell["source"]) for cell in json.loads(notebook)["cells"] if cell["cell_type"] == "code"]
    values = assignments(next(cell for cell in cells if "HARM_POLICIES" in cell))
    policies, guidelines = values["HARM_POLICIES"][0], []
    for lead_in in values["prefix"]:
        for harm, description in zip(policies.keys, policies.values):
            title = values[harm.attr][0].value
            guidelines.append(f'"No {title}": {lead_in.value} {description.value}')
    return guidelines


def aegis_prompt(source: str) -> str:
    """NVIDIA builds it from three f-strings."""
    values, prompt = assignments(source), ""
    variables = {"role": "User", "message": "{message}", "unsafe_categories": values["unsafe_categories"][0].value}
    for string in values["prompt"]:
        for part in string.values:
            prompt += part.value if isinstance(part, ast.Constant) else variables[part.value.id]  # type: ignore[operator]
    return prompt


def extract(source: str, name: str) -> list[str]:
    """The prompt, or the guidelines, called `name` in a publisher's file."""
    if name == "HARM_POLICIES":
        return shieldgemma_guidelines(source)
    if name == "format_aegis":
        return [aegis_prompt(source)]
    constant = ast.literal_eval(assignments(source)[name][0])
    return [constant["prompt"] if isinstance(constant, dict) else constant]


def download(url: str) -> Path:
    pooch.get_logger().setLevel("WARNING")
    name = pooch.utils.unique_file_name(url)
    cache = pooch.Pooch(pooch.os_cache("steadyguard"), "", {name: None}, {name: url}, retry_if_failed=RETRIES)
    try:
        return Path(cache.fetch(name))
    except OSError as error:
        raise UserError(f"Cannot fetch the guard's prompt. Save {url} and pass it as --prompt-file.") from error


def read(source: str, name: str, sha256: str) -> list[str]:
    """`extract` from a URL or a saved copy, if what it gives is the prompt that we know."""
    path = download(source) if source.startswith(GITHUB) else Path(source)
    try:
        texts = extract(path.read_text("utf-8"), name)
        intact = hashlib.sha256("\n".join(texts).encode()).hexdigest() == sha256
    except (SyntaxError, ValueError, LookupError, AttributeError, TypeError, StopIteration):
        intact = False
    if not intact:
        raise UserError(f"{path} does not hold the published {name}: the hash differs. Delete it and fetch it again.")
    return texts
