"""Reads a JSON list of [template, variables], and writes what transformers renders for each.

A template that raises gives null.
"""

import json
import sys
from typing import Any

from transformers.utils.chat_template_utils import _normalize_chat_messages, render_jinja_template


def render(template: str, variables: dict[str, Any]) -> str | None:
    messages = _normalize_chat_messages(variables.pop("messages"))
    try:
        return render_jinja_template([messages], chat_template=template, **variables)[0][0]
    except Exception:
        return None


json.dump([render(*job) for job in json.load(sys.stdin)], sys.stdout)
