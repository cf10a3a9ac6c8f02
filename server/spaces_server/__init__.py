"""One rank's pieces, versions and pins, and the services that hand them out."""
