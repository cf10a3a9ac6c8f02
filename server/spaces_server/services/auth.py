"""Who may talk to a rank. Both ports ask the same authenticator."""

import hmac

from spaces_core.errors import AuthenticationError, WrongPeerError
from spaces_core.limits import check_protocol


class Authenticator:
    def __init__(self, rank: int, incarnation: int, token: str) -> None:
        self._rank = rank
        self._incarnation = str(incarnation)
        self._token = token.encode()

    def admit(self, token: object, protocol: object = None, incarnation: object = None) -> None:
        """Raise unless the caller has the token, and means this process if it names one."""
        if protocol is not None:
            check_protocol(protocol)
        if incarnation is not None and str(incarnation) != self._incarnation:
            raise WrongPeerError("another space has taken its address")
        offered = token.encode(errors="replace") if isinstance(token, str) else b""
        if not hmac.compare_digest(offered, self._token):
            raise AuthenticationError(
                f"Rank {self._rank} refused the request: the token is missing or wrong. Pass the "
                "space's `space.token` as token=, or set SPACES_TOKEN."
            )
