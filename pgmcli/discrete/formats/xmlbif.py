"""Parses the XMLBIF 0.3 format."""

from dataclasses import dataclass, field
from xml.parsers import expat

from pgmcli.discrete.formats.builder import ImportedNetwork, NetworkBuilder, ParsedTable
from pgmcli.errors import InputError, Location
from pgmcli.labels import normalise_label


@dataclass(slots=True)
class XmlElement:
    """An XML element that, unlike ElementTree's, records its line number."""

    tag: str
    attributes: dict[str, str]
    file: str
    line: int
    text_chunks: list[str] = field(default_factory=list)
    children: list[XmlElement] = field(default_factory=list)

    def get_location(self) -> Location:
        return Location(self.file, self.line)

    def get_text(self) -> str:
        text = normalise_label("".join(self.text_chunks).strip())
        if not text:
            raise InputError(f"the `<{self.tag}>` element is empty", self.get_location())
        return text

    def find_children(self, *tags: str) -> list[XmlElement]:
        return [child for child in self.children if child.tag in tags]

    def find_child(self, tag: str) -> XmlElement:
        matches = self.find_children(tag)
        if len(matches) != 1:
            message = f"`<{self.tag}>` must have exactly one `<{tag}>`, but has {len(matches)}"
            raise InputError(message, self.get_location())
        return matches[0]


def parse_network(content: bytes, file: str) -> ImportedNetwork:
    root = _parse_xml(content, file).find_child("NETWORK")
    builder = NetworkBuilder(file, is_directed=True)
    for variable in root.find_children("VARIABLE"):
        name, kind = variable.find_child("NAME").get_text(), variable.attributes.get("TYPE", "nature")
        if kind.lower() in ("decision", "utility"):
            message = f"`{name}` is a {kind} node, but only chance nodes are supported"
            raise InputError(message, variable.get_location())
        states = [outcome.get_text() for outcome in variable.find_children("OUTCOME")]
        builder.declare_variable(name, states, variable.get_location)
    for definition in root.find_children("DEFINITION", "PROBABILITY"):
        builder.tables.append(_parse_table(definition, builder))
    return builder.build_network()


def _parse_table(definition: XmlElement, builder: NetworkBuilder) -> ParsedTable:
    names = [*definition.find_children("GIVEN"), definition.find_child("FOR")]
    scope = [builder.find_variable(name.get_text(), name.get_location) for name in names]
    entry_count, table = builder.reserve_table(scope, definition.get_location), definition.find_child("TABLE")
    try:
        entries = list(map(float, table.get_text().split()))
    except ValueError:
        message = f"the `<TABLE>` of `{names[-1].get_text()}` must contain only numbers and whitespace"
        raise InputError(message, table.get_location()) from None
    if len(entries) != entry_count:
        raise builder.build_count_error(len(entries), entry_count, table.get_location())
    return ParsedTable(scope, entries, definition.get_location, lambda _: table.get_location())


def _parse_xml(content: bytes, file: str) -> XmlElement:
    parser = expat.ParserCreate()
    stack = [XmlElement("", {}, file, 1)]

    def open_element(tag: str, attributes: dict[str, str]) -> None:
        element = XmlElement(tag.upper(), attributes, file, parser.CurrentLineNumber)
        stack[-1].children.append(element)
        stack.append(element)

    def reject_entity(name: str, *_: object) -> None:
        location = Location(file, parser.CurrentLineNumber)
        raise InputError(f"the XML entity `{name}` is not supported", location, "replace it with its text")

    parser.StartElementHandler = open_element
    parser.EndElementHandler = lambda _: stack.pop()
    parser.CharacterDataHandler = lambda text: stack[-1].text_chunks.append(text)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = reject_entity
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        message = f"the file is not well-formed XML: {expat.ErrorString(error.code)}"
        raise InputError(message, Location(file, error.lineno, error.offset + 1)) from None
    except LookupError, ValueError:
        message = f"the XML encoding of `{file}` is not supported"
        raise InputError(message, Location(file, 1), "save the file as UTF-8") from None
    return stack[0].children[0]
