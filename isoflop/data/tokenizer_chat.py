"""Renders a chat template as Transformers does. A template comes with a model, so it runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache, partial
from typing import NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from isoflop.errors import UserError


def render_chat(template: str, text: str, tokens: Mapping[str, str]) -> str:
    """`text` as a user's turn, followed by the opening of the answer. `tokens` are `bos_token` and the like."""
    messages = [{"role": "user", "content": text}]
    try:
        return _compile(template).render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None, **tokens
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise UserError(f"The model's chat template failed: {error}. Set chat=false to go without it.") from error


@lru_cache(maxsize=8)
def _compile(template: str) -> Template:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    # Transformers' `generation` block only marks the answers, so any block that prints its body can stand for it.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template))
