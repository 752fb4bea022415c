"""Names the everyday mistakes that keep text from being JSON."""

import re

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+("?)', re.DOTALL)
_IN_STRINGS = {
    r"[\0-\x1f]": r"a string holds a raw line break or tab, which JSON writes as \n or \t",
    r'\\[^"/bfnrtu]': r"a string holds a lone backslash, which JSON writes as \\",
    r"\\u[dD][89abAB]..(?!\\u[dD][c-fC-F])": "a string holds half of a character, such as an emoji that was cut in two",
}
_OUTSIDE_STRINGS = {
    r"//|/\*|#": "JSON has no comments",
    r"['\u2018\u201c\u201d]": "JSON needs straight double quotes around its names and strings",
    r"\b(?:NaN|nan|Infinity|inf)\b": "JSON has no NaN or Infinity, so write null",
    r"\b(?:True|False|None|TRUE|FALSE|NULL|undefined)\b": "JSON writes true, false and null, in lower case",
    r"[{,]\s*+\w++\s*+:|^\s*+\w++\s*+:": "JSON needs double quotes around a field's name",
    r",\s*+[]}]": "JSON allows no comma after the last item",
    r":\s*+(?:-?0[0-9]|\+[0-9]|-?\.[0-9])": "a JSON number cannot start with a zero, a plus or a point; quote a code",
    r":\s*+-?[0-9]++,[0-9]": "a JSON number has a decimal point, and not a comma",
}


def mistake_in(text: str) -> str | None:
    """Of a record, or of one line of a document."""
    bare = _STRING.sub('""', text)
    for pattern, mistake in _OUTSIDE_STRINGS.items():
        if re.search(pattern, bare):
            return mistake
    for string in _STRING.finditer(text):
        if not string[1]:
            return "a string does not end on its line"
        for pattern, mistake in _IN_STRINGS.items():
            if re.search(pattern, string[0].replace("\\\\", "")):
                return mistake
    return None


def mistake_in_line(line: str) -> str | None:
    """Of JSON Lines, which people often mix up with JSON."""
    line = line.strip()
    if line.startswith("[") or line == "{":
        return "JSON Lines has one whole object on each line, so give a JSON array or document the ending .json"
    if line.endswith("},"):
        return "JSON Lines has no comma after a line's object"
    if mistake := mistake_in(line):
        return mistake
    bare = _STRING.sub('""', line)
    if re.search(r"}\s*+{", bare):
        return "JSON Lines has only one object on each line"
    if bare.count("{") > bare.count("}"):
        return "the object does not end on its line, as if the file were cut short"
    return None
