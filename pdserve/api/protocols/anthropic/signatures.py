"""The signature of a thinking block. Clients send it back, and some drop a block that has none.

With `display: omitted` the block's text is empty, and the signature carries the reasoning to the next turn.
It is encoded, not encrypted, and never checked: a client may write any history that it likes.
"""

import base64

PLAIN = "pdserve"
CARRYING = "pdserve:"


def sign(reasoning: str, omitted: bool) -> str:
    return CARRYING + base64.b64encode(reasoning.encode()).decode() if omitted else PLAIN


def carried_reasoning(signature: str) -> str:
    """Empty for another server's signature. Raises ValueError if one of ours is damaged."""
    if not signature.startswith(CARRYING):
        return ""
    return base64.b64decode(signature.removeprefix(CARRYING), validate=True).decode()
