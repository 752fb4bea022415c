"""Access tokens from an OAuth 2 token URL, and the keeping of a refresh token that rotates."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from gapless.errors import GaplessError
from gapless.mirroring.feeds.described.model import OAuth
from gapless.mirroring.feeds.described.variables import Variables
from gapless.mirroring.http import Http, Refusal, shown


class AccessTokens:
    """One for all the tables of a description."""

    def __init__(self, oauth: OAuth, folder: Path, variables: Variables) -> None:
        self._url, self._form, self._variables = oauth.token_url, dict(oauth.form), variables
        self._file = folder / os.path.expanduser(oauth.token_file) if oauth.token_file else None
        self._access_token = ""

    def sign_in(self, http: Http, *, anew: bool = False) -> None:
        if anew or not self._access_token:
            self._access_token = self._fetch()
        http.set_header("Authorization", f"Bearer {self._access_token}")

    def _fetch(self) -> str:
        with self._token_file() as save, closing(Http(self._url)) as http:
            self._variables.hide_from(http)
            for name in ("refresh_token", "client_secret", "password"):
                http.hide(self._form.get(name, ""))
            try:
                granted = http.post(self._url, data=self._form).json()
            except Refusal as refusal:
                stored = f" After a new login, delete {self._file}." if self._file and self._file.exists() else ""
                raise GaplessError(refusal.message, f"Check `form` in [oauth].{stored}") from None
            match granted:
                case {"refresh_token": str(rotated)} if rotated and rotated != self._form.get("refresh_token"):
                    self._form["refresh_token"] = rotated
                    save(rotated)
        match granted:
            case {"access_token": str(token)} if token:
                return token
        raise GaplessError(f"{shown(self._url)} gave no access_token.", "Check `token_url` and `form` in [oauth].")

    @contextmanager
    def _token_file(self) -> Iterator[Callable[[str], None]]:
        """Load the stored refresh token, and give a way to replace it.

        The new file is opened before the old token is spent, so that a folder that cannot be written loses nothing.
        """
        if (file := self._file) is None:
            yield lambda token: None
            return
        try:
            if file.exists() and (stored := file.read_text("utf-8-sig").strip()):
                self._form["refresh_token"] = stored
            with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as folder:
                draft = Path(folder, "token")
                draft.touch(0o600)

                def save(token: str) -> None:
                    with draft.open("w", encoding="utf-8") as out:
                        print(token, file=out, flush=True)
                        os.fsync(out.fileno())
                    draft.replace(file)

                yield save
        except (OSError, UnicodeError) as error:
            raise GaplessError(f"Cannot keep the refresh token in {file}: {error}.", "Check `token_file`.") from None
