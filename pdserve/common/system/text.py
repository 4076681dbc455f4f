"""Text as editors and spreadsheets really save it."""

import codecs


def decode_text(data: bytes | bytearray) -> str:
    """UTF-16 by its byte-order mark, else UTF-8, else Windows' legacy encoding."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
