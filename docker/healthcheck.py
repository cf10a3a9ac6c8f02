"""The image's health check: exits with 0 if this container's rank serves. It needs no token.

With --all-ranks, every rank that the space began with must serve. That takes SPACES_TOKEN, and a
space without certificates of your own.
"""

import sys
from contextlib import closing

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from spaces.job import discovery
from spaces.job.connect import enter
from spaces_client.directory.channel import RankChannel
from spaces_core import settings
from spaces_core.errors import SpacesError
from spaces_core.net import network
from spaces_core.net.port_probe import probe_port
from spaces_protos import spaces_pb2 as pb

HOST, SECONDS = "127.0.0.1", 3


def own_port() -> int:
    if port := int(settings.variable("PORT") or 0):
        return port
    for listing in discovery.listings():
        return network.split_address(listing.address)[1]
    sys.exit("No rank runs here.")


def check_all_ranks(port: int) -> None:
    roster, bootstrap = enter(f"{HOST}:{port}", None, None, SECONDS)
    bootstrap.close()
    for member in roster.members:
        # The incarnation tells the rank from a new process at its address.
        rank = RankChannel(
            member.address, bootstrap.credentials, member.incarnation, member.encrypted
        )
        with closing(rank):
            try:
                rank.call("Describe", pb.DescribeRequest(), SECONDS)
            except SpacesError as error:
                sys.exit(f"Rank {member.rank} is gone: {error}")


def check_own_rank(port: int) -> None:
    found = probe_port(f"{HOST}:{port}", SECONDS)
    if found is None:
        sys.exit(f"No rank answers on port {port}.")
    if found.certificate is not None:
        # An encrypted port takes no call without credentials, so its handshake has to do.
        return
    with grpc.insecure_channel(f"{HOST}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest()
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=SECONDS)
    if reply.status != reply.SERVING:
        sys.exit(f"The rank on port {port} does not serve.")


if __name__ == "__main__":
    check = check_all_ranks if "--all-ranks" in sys.argv else check_own_rank
    try:
        check(port := own_port())
    except (OSError, grpc.RpcError) as error:
        sys.exit(f"No rank answers on port {port}: {error}")
