"""The control channel and the data links."""

import os

# gRPC reads these when it is imported. Loader processes are forked but never use it, so its fork
# handlers could only stall them; and we report failed connections ourselves.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Its own resolver, c-ares, knows only DNS and /etc/hosts. A cluster's names may come from LDAP or Slurm.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
