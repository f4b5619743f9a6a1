"""What Triton does not do by itself: notice a dead Python process, and answer what it accepted before it stops.

`serve` imports this folder, and `package` copies it into the image. So it imports only the standard library.
"""

PLAN_FILE = "drain-plan.json"
"""In the image's copy of this folder."""

LINGER_VARIABLE = "AITUNE_TRITON_LINGER_SECONDS"
"""How long the image serves on after SIGTERM, as a cluster goes on sending it clients for a moment."""

GATEWAY_VARIABLE = "AITUNE_TRITON_GATEWAY"
"""The flags of the image's gateway. Without any, none is started."""
