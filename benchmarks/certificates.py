"""TLS files from a made-up authority."""

from pathlib import Path

import trustme

from spaces import TLS


def certify(
    folder: Path, authority: trustme.CA, mutual: bool = False, host: str = "127.0.0.1"
) -> TLS:
    folder.mkdir()
    leaf = authority.issue_cert(host)
    leaf.cert_chain_pems[0].write_to_path(folder / "cert")
    leaf.private_key_pem.write_to_path(folder / "key")
    authority.cert_pem.write_to_path(folder / "ca")
    return TLS(folder / "cert", folder / "key", folder / "ca", mutual)
