"""Another name for `RelayNode`."""

from spaces_client.routes.relay.node import RelayNode

RelayBuffers = RelayNode
