"""Between text and tokens: a model's tokenizer and chat template."""

import datetime
import functools
import importlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import plait
from plait.models.folders import Source, find_folder, read_json, read_text

# Unicode keeps this character for a program's own use.
_BREAK = "\ufdd0"


class Tokenizer:
    """The tokenizer in a folder or a repository of the hub. `chat_template` is None if it has none."""

    def __init__(self, source: Source) -> None:
        tokenizers = _optional("tokenizers")
        folder = find_folder(source, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
        # A file may ask to cut or pad every text, which is not the tokenizer's to decide.
        definition = read_json(path := folder / "tokenizer.json") | {"truncation": None, "padding": None}
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.0.
            self._special = [token["content"] for token in definition.get("added_tokens") or () if token["special"]]
        except Exception as error:  # The library has no kind of its own.
            raise plait.FormatError(f"{str(path)!r} is no tokenizer: {error}.") from None
        settings = read_json(folder / "tokenizer_config.json", optional=True)
        self.chat_template = _chat_template(folder, settings)
        self._named_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, by default with the special tokens that the model expects around it."""
        if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
            raise plait.ArgumentError(f"the tokenizer needs a string of valid Unicode, but got {text!r:.80}.")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[Mapping[str, str]], *, add_generation_prompt: bool = True) -> list[int]:
        """The ids of a conversation, whose messages have a "role" and a "content", up to where the answer starts.

        A special token that a message spells out stays plain text, so it cannot end the turn.
        """
        if self.chat_template is None:
            raise plait.UnsupportedError("the tokenizer has no chat template. Use `encode`, or set `chat_template`.")
        if not isinstance(messages, Sequence) or not all(map(_is_message, messages)):
            raise plait.ArgumentError('messages are like [{"role": "user", "content": "Hello"}].')
        broken = [{**message, "content": self._break_special_tokens(message["content"])} for message in messages]
        text = _render(
            self.chat_template, messages=broken, add_generation_prompt=add_generation_prompt, **self._named_tokens
        )
        return [id for piece in text.split(_BREAK) for id in self.encode(piece, add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, without special tokens."""
        try:
            return self._tokenizer.decode(list(map(int, ids)), skip_special_tokens=True)
        except plait.Error:
            raise
        except (TypeError, ValueError, OverflowError):
            raise plait.ArgumentError(f"the tokenizer needs a list of token ids, but got {ids!r:.80}.") from None

    def stream(self, ids: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text of the ids as they come, in whole characters. `after` is the prompt that they continue."""
        # A token's text can depend on the one before it, and a character can take several.
        earlier, waiting, text = list(after), [], ""
        for id in ids:
            waiting.append(id)
            text = self.decode(earlier + waiting)[len(self.decode(earlier)) :]
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                earlier, waiting, text = waiting, [], ""
        if text:
            yield text

    def _break_special_tokens(self, text: str) -> str:
        for token in self._special:
            text = text.replace(token, token[:1] + _BREAK + token[1:])
        return text


def _is_message(given: Any) -> bool:
    return isinstance(given, Mapping) and isinstance(given.get("content"), str) and "role" in given


def _chat_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        return next(named, {}).get("template")
    return template


def _render(template: str, **variables: Any) -> str:
    """A template is a program from a stranger, so it runs in Jinja's sandbox."""
    environment = _optional("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: f"{datetime.datetime.now():{form}}")
    try:
        return environment.from_string(template).render(variables)
    except plait.Error:
        raise
    except Exception as error:  # A template can raise anything that an expression can.
        raise plait.FormatError(f"the chat template failed: {type(error).__name__}: {error}") from None


def _refuse(reason: str) -> NoReturn:
    raise plait.ArgumentError(f"the chat template refuses the conversation: {reason}")


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise plait.UnsupportedError(f'text needs the package {package}. Install plait\'s extra "text".') from None
