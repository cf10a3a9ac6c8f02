"""Who may talk to a rank or a relay. All of its ports ask the same authenticator."""

import hmac
from collections.abc import Callable

from spaces_core.errors import AuthenticationError, WrongPeerError
from spaces_core.limits import check_protocol
from spaces_core.net.credentials import Credentials


class Authenticator:
    def __init__(self, who: str, incarnation: int, credentials: Callable[[], Credentials]) -> None:
        """`who` names this side in errors.

        `credentials` is a function, because a relay's token changes if the job comes back with
        another.
        """
        self.who, self._incarnation, self.credentials = who, str(incarnation), credentials

    def admit(self, token: object, protocol: object = None, incarnation: object = None) -> None:
        """Raise unless the caller has the token. Any protocol or incarnation must be ours."""
        if protocol is not None:
            check_protocol(protocol)
        if incarnation is not None and str(incarnation) != self._incarnation:
            raise WrongPeerError("another space has taken its address")
        credentials = self.credentials()
        if not credentials.sends_token:
            # The port's handshake has admitted only a caller that has the token.
            return
        given = token.encode(errors="replace") if isinstance(token, str) else b""
        if not hmac.compare_digest(given, credentials.token.encode()):
            raise AuthenticationError(
                f"{self.who} refused the request: the token is missing or wrong. Pass the "
                "space's `space.token` as token=, or set SPACES_TOKEN."
            )
