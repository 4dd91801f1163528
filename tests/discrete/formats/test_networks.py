import gzip
import random
import unicodedata

import numpy as np
import pytest

from pgmcli.discrete.formats import is_network_file, read_evidence, read_network
from pgmcli.discrete.lookup import find_state
from pgmcli.errors import InputError

UNQUOTED_BIF = """network garden { property url = http://example.org/a ; }
variable rain { type discrete [ 2 ] { <5, 5+ }; }
variable hose { type discrete [ 2 ] { on, off }; }
variable lawn { type discrete [ 3 ] { dry, damp/wet, mud }; }
probability ( rain ) { table 0.8, 0.2; }  // a comment
probability ( hose ) { table 0.3, 0.7; }
probability ( lawn | rain, hose ) {
  (5+, on) 0.0, 0.1, 0.9;
  (<5, off) 1.0, 0.0, 0.0;
  default 0.2, 0.5, 0.3;
}
"""
QUOTED_BIF = """/* tables may
come first */ network "garden" { property "a; b" ; }
probability ( "lawn" "rain" "hose" ) { table 0.2 1 0 0.2  0.5 0 0.1 0.5  0.3 0 0.9 0.3 ; }
variable "rain" { type discrete[2] { "<5" "5+" }; property "position = (1, 2)" ; }
variable "hose" { type discrete[2] { "on" "off" }; }
variable "lawn" { type discrete[3] { "dry" "damp/wet" "mud" }; }
probability ( "rain" ) { table 0.8 0.2 ; }
probability ( "hose" ) { table 0.3 0.7 ; }
"""
XML_BIF = """<?xml version="1.0" encoding="US-ASCII"?>
<BIF VERSION="0.3"><NETWORK><NAME>garden</NAME>
<VARIABLE TYPE="nature"><NAME>rain</NAME><OUTCOME>&lt;5</OUTCOME><OUTCOME>5+</OUTCOME></VARIABLE>
<VARIABLE><NAME>hose</NAME><OUTCOME>on</OUTCOME><OUTCOME>off</OUTCOME></VARIABLE>
<VARIABLE><NAME>lawn</NAME><OUTCOME>dry</OUTCOME><OUTCOME>damp/wet</OUTCOME><OUTCOME>mud</OUTCOME></VARIABLE>
<DEFINITION><FOR>rain</FOR><TABLE> 0.8 0.2 </TABLE></DEFINITION>
<DEFINITION><FOR>hose</FOR><TABLE> 0.3 0.7 </TABLE></DEFINITION>
<DEFINITION><FOR>lawn</FOR><GIVEN>rain</GIVEN><GIVEN>hose</GIVEN>
<TABLE> 0.2 0.5 0.3 1 0 0 0 0.1 0.9 0.2 0.5 0.3 </TABLE></DEFINITION>
</NETWORK></BIF>
"""
BAYES_UAI = """BAYES
3
2 2 3
3
1 0
1 1
3 0 1 2
2 0.8 0.2
2 0.3 0.7
12
0.2 0.5 0.3
1 0 0
0 0.1 0.9
0.2 0.5 0.3
"""
MARKOV_UAI = BAYES_UAI.replace("BAYES", "MARKOV")
FORMAT_CASES = [
    ("bif", UNQUOTED_BIF),
    ("bif", QUOTED_BIF),
    ("xmlbif", XML_BIF),
    ("uai", BAYES_UAI),
    ("uai", MARKOV_UAI),
]
FORMAT_IDS = ["plain", "quoted", "xml", "bayes", "markov"]
LAWN_CPT = [[[0.2, 0.5, 0.3], [1, 0, 0]], [[0, 0.1, 0.9], [0.2, 0.5, 0.3]]]


@pytest.fixture
def parse_network(tmp_path):
    def parse_text(suffix, text):
        path = tmp_path / f"garden.{suffix}"
        path.write_bytes(text.encode("latin-1"))
        assert is_network_file(path)
        return read_network(path)

    return parse_text


@pytest.fixture
def parse_evidence(parse_network, tmp_path):
    named_network = parse_network("uai", BAYES_UAI).named_network

    def parse_text(text):
        (tmp_path / "seen.evid").write_bytes(text.encode("latin-1"))
        return read_evidence(tmp_path / "seen.evid", named_network)

    return parse_text


def compute_joint(network):
    operands = [
        operand
        for block in network.blocks
        for scope, log_table in zip(block.scopes, block.log_tables, strict=True)
        for operand in (np.exp(log_table), scope.tolist())
    ]
    return np.einsum(*operands, list(range(len(network.cardinalities))))


@pytest.mark.parametrize(("suffix", "text"), FORMAT_CASES, ids=FORMAT_IDS)
def test_all_formats_parse_to_same_joint_distribution(parse_network, suffix, text):
    expected = np.einsum("r,h,rhl->rhl", [0.8, 0.2], [0.3, 0.7], LAWN_CPT)
    np.testing.assert_allclose(compute_joint(parse_network(suffix, text).named_network.network), expected)


def test_parser_preserves_state_names_and_edges(parse_network):
    bayes_file, markov_file = parse_network("bif", QUOTED_BIF), parse_network("uai", MARKOV_UAI)
    assert bayes_file.parents == {"rain": (), "hose": (), "lawn": ("rain", "hose")}
    assert bayes_file.named_network.groups["lawn"].states == ["dry", "damp/wet", "mud"]
    assert not bayes_file.undirected_edges and not bayes_file.named_network.unnormalised_fields
    assert markov_file.undirected_edges == [("0", "1"), ("0", "2"), ("1", "2")]
    assert markov_file.named_network.unnormalised_fields == (markov_file.named_network.network,)
    assert not any(block.is_conditional for block in markov_file.named_network.network.blocks)


def test_rounded_row_is_not_renormalised_or_marked_conditional(parse_network):
    network = parse_network("bif", UNQUOTED_BIF.replace("0.3, 0.7", "0.3, 0.6995")).named_network.network
    assert compute_joint(network).sum() == pytest.approx(0.9995, abs=1e-12)
    assert [block.scopes.tolist() for block in network.blocks if not block.is_conditional] == [[[1]]]


@pytest.mark.parametrize(
    ("suffix", "text", "line_number", "expected_message"),
    [
        ("bif", UNQUOTED_BIF.replace("0.1, 0.9", "0.1, 0.8"), 8, "the row `5+, on` of `lawn` sums to 0.9"),
        ("bif", UNQUOTED_BIF.replace("0.2, 0.5", "-0.2, 0.9"), 10, "non-negative"),
        ("bif", UNQUOTED_BIF.replace("default", "(5+, off)"), 7, "the row `<5, on` of `lawn` is missing"),
        ("bif", UNQUOTED_BIF.replace("default", "(5+, on)"), 10, "duplicate row"),
        ("bif", UNQUOTED_BIF.replace("<5, off", "<5, of"), 9, "did you mean `off`"),
        ("bif", UNQUOTED_BIF.replace("[ 3 ]", "[ 4000000000 ]"), 4, "but lists 3"),
        (
            "bif",
            UNQUOTED_BIF.replace("( rain ) { table", "( rain | lawn ) { default"),
            5,
            "rain -> lawn -> rain",
        ),
        ("bif", UNQUOTED_BIF.replace("( hose )", "( rain )"), 6, "more than one probability table"),
        ("xmlbif", XML_BIF.replace("0.3 0.7", "0.3"), 7, "scope requires 2"),
        ("xmlbif", XML_BIF.replace("<BIF", '<!DOCTYPE BIF [<!ENTITY a "b">]><BIF'), 2, "XML entity `a`"),
        ("xmlbif", XML_BIF.replace("nature", "decision"), 3, "only chance nodes"),
        ("uai", BAYES_UAI.replace("1 0 0", "1 0 1"), 12, "sums to 2"),
        ("uai", BAYES_UAI.replace("1 0 0", "1 nan 0"), 12, "finite"),
        ("uai", BAYES_UAI.replace("3 0 1 2", "3 0 1 3"), 7, "at most 2"),
        ("uai", BAYES_UAI + "0.5", 15, "the end of the file"),
        ("uai", BAYES_UAI.replace("2 2 3", "90000 90000 3"), 7, "the limit is"),
        ("uai", "MARKOV\n999999999999\n2", 2, "remaining token count is 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_parse_error_reports_line_number(parse_network, suffix, text, line_number, expected_message):
    with pytest.raises(InputError) as exc_info:
        parse_network(suffix, text)
    assert expected_message in str(exc_info.value)
    assert f"garden.{suffix}:{line_number}:" in str(exc_info.value)


def test_evidence_parses_with_or_without_sample_count(parse_evidence):
    assert parse_evidence("2 0 1 2 2") == parse_evidence("1\n2 0 1 2 2\n") == {0: 1, 2: 2}
    assert parse_evidence("1 2 0") == parse_evidence("1\n1 2 0") == {2: 0}
    assert parse_evidence("0") == parse_evidence("1\n0") == {}


@pytest.mark.parametrize("text", ["", "1 0 2", "1 3 0", "2 0 0 0 1", "2 0 0", "2\n1 0 0\n1 0 1"])
def test_invalid_evidence_is_rejected_with_line_number(parse_evidence, text):
    with pytest.raises(InputError, match=r"seen\.evid:\d"):
        parse_evidence(text)


FUZZ_TOKENS = [
    *'{}()[]|;,"<>/&#\n\0\xff',
    "/*",
    "//",
    "0",
    "1",
    "-1",
    "1e999",
    "9" * 30,
    "default",
    "table",
    "property",
]


def generate_mutants(text, mutant_count):
    rng = random.Random(0)
    for _ in range(mutant_count):
        tokens = text.replace("\n", " \n ").replace("><", "> <").split(" ")
        for _ in range(rng.randint(1, 3)):
            index, token = rng.randrange(len(tokens)), rng.choice(rng.choice([FUZZ_TOKENS, tokens]))
            offset = rng.randint(0, len(tokens[index]))
            tokens[index] = rng.choice(
                [
                    "",
                    token,
                    f"{token} {tokens[index]}",
                    tokens[index][:offset] + token + tokens[index][offset + 1 :],
                ]
            )
        yield " ".join(tokens[: rng.choice([None, None, rng.randrange(len(tokens))])])


@pytest.mark.parametrize(("suffix", "text"), FORMAT_CASES, ids=FORMAT_IDS)
def test_fuzzed_network_is_valid_or_rejected_with_line_number(parse_network, suffix, text):
    for mutant in generate_mutants(text, 500):
        try:
            named_network = parse_network(suffix, mutant).named_network
        except InputError as error:
            assert error.diagnostics[0].location.line or "is not text" in str(error)
        else:
            assert named_network.unnormalised_fields or compute_joint(
                named_network.network
            ).sum() == pytest.approx(1, abs=4e-3)


def test_fuzzed_evidence_is_valid_or_rejected_with_line_number(parse_evidence):
    for mutant in generate_mutants("1\n2 0 1 2 2", 300):
        try:
            observed_states = parse_evidence(mutant)
        except InputError as error:
            assert error.diagnostics[0].location.line or "is not text" in str(error)
        else:
            assert all(0 <= state < (2, 2, 3)[variable] for variable, state in observed_states.items())


@pytest.mark.parametrize(("suffix", "text"), FORMAT_CASES, ids=FORMAT_IDS)
def test_gzip_file_parses_unless_truncated(parse_network, tmp_path, suffix, text):
    path = tmp_path / f"garden.{suffix}.gz"
    path.write_bytes(gzip.compress(text.encode()))
    assert is_network_file(path)
    np.testing.assert_array_equal(
        compute_joint(read_network(path).named_network.network),
        compute_joint(parse_network(suffix, text).named_network.network),
    )
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match=r"gzip file `.+` is corrupt"):
        read_network(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_bif_encodings_and_newlines_are_decoded(tmp_path, encoding, newline):
    path = tmp_path / "garden.bif"
    path.write_text(UNQUOTED_BIF.replace("mud", "Tromsø"), encoding=encoding, newline=newline)
    assert read_network(path).named_network.groups["lawn"].states[-1] == "Tromsø"


def test_nfc_and_nfd_names_are_equal(tmp_path):
    path = tmp_path / "garden.bif"
    text = UNQUOTED_BIF.replace("off", "arrêt").replace("hose", "tuyère")
    path.write_text(text.replace("ê", "e\u0302", 1).replace("è", "e\u0300", 1), encoding="utf-8")
    groups = read_network(path).named_network.groups
    assert find_state(groups, unicodedata.normalize("NFD", "tuyère"), "arrêt") == (groups["tuyère"], 0, 1)


@pytest.mark.parametrize(
    "states",
    [
        ("[18,35]", "(35,60]"),
        ("[0,1)", "[1,Inf)"),
        ("(0, 1]", "(1, 2]"),
        ("(0,1)", "(1,2)"),
        ("(-Inf,1e+03]", ">=7.5"),
        ("very", "very high"),
        ("a/b", "a|b"),
        ("low (1)", "1)"),
        ("1,000-2,000", "<5"),
    ],
)
def test_unquoted_states_are_parsed_verbatim(parse_network, states):
    text = UNQUOTED_BIF.replace("<5", "FIRST").replace("5+", states[1]).replace("FIRST", states[0])
    text = text.replace(" on", f" {states[0]}").replace(" off", f" {states[1]}")
    named_network = parse_network("bif", text).named_network
    assert named_network.groups["rain"].states == named_network.groups["hose"].states == list(states)
    assert find_state(named_network.groups, "rain", states[1])[2] == 1
    np.testing.assert_array_equal(
        compute_joint(named_network.network),
        compute_joint(parse_network("bif", UNQUOTED_BIF).named_network.network),
    )


def test_unknown_interval_state_error_quotes_full_label(parse_network):
    text = UNQUOTED_BIF.replace("{ <5", "{ (0,5]").replace("(<5", "((0,6]")
    with pytest.raises(InputError, match=r"garden.bif:9:.*`\(0,6\]` is not a state"):
        parse_network("bif", text)


@pytest.mark.parametrize(
    "text",
    [BAYES_UAI.replace("1 0 0", "0 0 0"), "BAYES 3 2 2 1 3 1 0 1 1 3 0 1 2 2 .5 .5 2 .5 .5 4 .1 .9 1 .4"],
)
def test_bayes_file_with_evidence_equals_markov_file(parse_network, text):
    bayes_file, markov_file = (
        parse_network("uai", text),
        parse_network("uai", text.replace("BAYES", "MARKOV")),
    )
    np.testing.assert_array_equal(
        compute_joint(bayes_file.named_network.network), compute_joint(markov_file.named_network.network)
    )
    assert (
        bayes_file.undirected_edges == markov_file.undirected_edges
        and bayes_file.parents == markov_file.parents
    )
    assert bayes_file.named_network.unnormalised_fields == (bayes_file.named_network.network,)


def test_zero_row_is_rejected_in_bif(parse_network):
    with pytest.raises(InputError, match="sums to 0, not 1"):
        parse_network("bif", UNQUOTED_BIF.replace("1.0, 0.0, 0.0", "0, 0, 0"))


def test_quoted_states_may_contain_commas(parse_network):
    text = UNQUOTED_BIF.replace("<5,", '"a, b"').replace("5+,", '"c"').replace("5+", '"c"')
    network = parse_network("bif", text).named_network.network
    np.testing.assert_array_equal(
        compute_joint(network), compute_joint(parse_network("bif", UNQUOTED_BIF).named_network.network)
    )
