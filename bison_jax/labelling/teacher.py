"""Asks a server with OpenAI's chat route for a text's target. Nothing is sent to any other."""

import os
import textwrap
import urllib.parse
from typing import Any, NamedTuple

from bison_jax.data import chats
from bison_jax.errors import RunError, UserError
from bison_jax.labelling.prompt import MAX_PAIRS, Message, Prompt
from bison_jax.runtime.imports import import_required

KEY_VARIABLE = "BISON_TEACHER_KEY"

_NO_KEY = "none"  # The client needs one, and a server without keys ignores it.
_CONNECT_SECONDS = 10
_MAX_QUOTED_CHARACTERS = 200
_STATUSES_OF_A_BAD_TEXT = (400, 413, 422)


class TextRefused(RunError):
    """The server turned one request down. That may be the fault of its text, or of all."""


class Answer(NamedTuple):
    target: str | None  # None if the answer did not fit, even at the second asking
    fault: str | None = None


class Address(NamedTuple):
    url: str
    model: str

    @classmethod
    def checked(cls, url: str, model: str | None, flag: str) -> "Address":
        """`flag` is the one that gave the URL. No message quotes it, as it may hold a secret."""
        try:
            parts = urllib.parse.urlsplit(url)
            is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            raise UserError(f"{flag} must be a base URL, such as http://127.0.0.1:8000/v1.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise UserError(f"{flag} must have no password or query. Put a key in {KEY_VARIABLE}.")
        if not (model and model.strip()):
            raise UserError(f"{flag} needs {flag}_model, the name of a model on that server.")
        return cls(url.rstrip("/").removesuffix("/chat/completions"), model)


class Teacher:
    def __init__(self, address: Address, prompt: Prompt, seconds: float, retries: int) -> None:
        """A request may take `seconds`. One that fails for a passing reason is sent again."""
        self._openai = import_required("openai", "A teacher or a fallback", extra="teacher")
        self.address = address
        self.prompt = prompt
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} has a character that no key has. Set it again.")
        self._options: dict[str, Any] = {"temperature": 0}
        self._client = self._new_client(seconds, retries)

    def _new_client(self, seconds: float, retries: int) -> Any:
        # A redirect would send the texts elsewhere. So would a proxy, where it can read them.
        connection = self._openai.DefaultAsyncHttpxClient(
            follow_redirects=False, trust_env=self.address.url.startswith("https")
        )
        # The client would send along the accounts and headers of these, which are for OpenAI.
        names = [name for name in os.environ if name.startswith("OPENAI_")]
        hidden = {name: os.environ.pop(name) for name in names}
        try:
            return self._openai.AsyncOpenAI(
                base_url=self.address.url,
                api_key=self._key or _NO_KEY,
                timeout=self._openai.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS)),
                max_retries=retries,
                http_client=connection,
            )
        finally:
            os.environ.update(hidden)

    @property
    def destination(self) -> str:
        """Says where a text goes, and what goes with it."""
        place = f"{self.address.model} at {self.address.url}"
        if not self.prompt.pairs:
            return place
        return f"{place}, each with up to {min(MAX_PAIRS, len(self.prompt.pairs))} labelled pairs"

    async def close(self) -> None:
        await self._client.close()

    async def ask(self, source: str) -> Answer:
        """An answer that does not fit is asked for once more, with what was wrong with it."""
        messages = self.prompt.messages(source)
        answer = await self._answer(messages)
        if answer.fault:
            reminder = f"\n\nAn earlier answer to the last source was refused: {answer.fault}."
            messages[0]["content"] += reminder
            answer = await self._answer(messages)
        return answer

    async def _answer(self, messages: list[Message]) -> Answer:
        completion = await self._complete(messages)
        try:
            choice = completion.choices[0]
            (turn,) = chats.read_turns([choice.message.model_dump(warnings=False)], "The answer")
        except (AttributeError, LookupError, TypeError) as error:
            raise UserError(
                f"{self.address.url} does not answer as OpenAI's chat route does. Check the URL, "
                "which mostly ends in /v1."
            ) from error
        except UserError:
            return Answer(None, "it is no text or tool call")
        if choice.finish_reason in ("length", "content_filter"):
            return Answer(None, "it was cut off")
        try:
            turn.text.encode()  # JSON can hold half a character, and a file cannot.
            return Answer(self.prompt.target_in(turn.text))
        except ValueError as fault:
            return Answer(None, self._quoted(str(fault)))

    async def _complete(self, messages: list[Message]) -> Any:
        url = self.address.url
        options = self._options
        try:
            create = self._client.chat.completions.create
            return await create(model=self.address.model, messages=messages, **options)
        except self._openai.APIStatusError as error:
            if error.param in options:  # Some models take no temperature.
                self._options = {}
                return await self._complete(messages)
            raise self._refusal(error.status_code, error.message) from None
        except self._openai.APITimeoutError:
            raise RunError(f"{url} did not answer in time.") from None
        except self._openai.APIConnectionError:
            raise RunError(f"Cannot reach {url}. See that it runs, and check the URL.") from None
        except ValueError:  # The body is not the JSON that it claims to be.
            return None

    def _refusal(self, status: int, message: str) -> Exception:
        said = f"{self.address.url} answered: {self._quoted(message)}"
        if status in (401, 403):
            cure = f"Check the key in {KEY_VARIABLE}" if self._key else f"Set {KEY_VARIABLE}"
            return UserError(f"{cure}. {said}")
        if status in (404, 405):
            return UserError(
                f"Check the model's name, and the URL, which mostly ends in /v1. {said}"
            )
        if 300 <= status < 400:
            return UserError(f"{self.address.url} points to another address. Give that one.")
        if status in _STATUSES_OF_A_BAD_TEXT:
            return TextRefused(said)
        if status == 429:
            return RunError(f"A rate limit or a quota is used up. {said}")
        return RunError(said)

    def _quoted(self, text: str) -> str:
        """Returns a server's words shortened, and without the key, which some repeat."""
        if self._key:
            text = text.replace(self._key, "[the key]")
        return textwrap.shorten(text, _MAX_QUOTED_CHARACTERS, placeholder=" ...")
