"""An HTTP server in front of Triton, for OpenAI's and Cohere's clients and for plain JSON.

It learns all that it needs from the models' configs, over gRPC. `package` copies this folder into the image, so it
imports nothing else of aitune-triton.
"""

DEFAULT_PORT = 9000

DEFAULT_MAX_BODY_MIB = 32

API_KEY_VARIABLE = "AITUNE_TRITON_API_KEY"
"""If it is set, clients must send its value as a bearer token."""
