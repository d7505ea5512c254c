"""Real text that every Python has."""

import re
from pydoc_data.topics import topics


def paragraphs():
    text = "\n".join(line.rstrip() for line in "\n\n".join(topics.values()).split("\n"))
    return list(dict.fromkeys(filter(None, map(str.strip, re.split(r"\n\n+", text)))))
