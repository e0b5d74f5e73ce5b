import gzip

import numpy as np
import pytest
from networks import declare
from numpy.testing import assert_allclose
from pgmpy.readwrite import BIFWriter

import consilience as cs

# Node 0 is the child of 2 and 1, in that order.
CHILD = np.array([[[0.9, 0.1], [0.8, 0.2], [0.7, 0.3]], [[0.4, 0.6], [1e-5, 0.99999], [0.5, 0.5]]])
VALUES = " ".join(map(str, CHILD.ravel()))
UAI = f"BAYES # a comment\n3\n2 3 2\n3\n3 2 1 0\n1 1\n1 2\n\n12\n{VALUES}\n3 .2 0.3 5E-1\n2 0.25 0.75\n"
XML = f"""<?xml version="1.0" encoding="ISO-8859-1"?>
<BIF VERSION="0.3" xmlns="urn:bif"><NETWORK>
<VARIABLE TYPE="nature"><NAME> var_0 </NAME><OUTCOME>né</OUTCOME><OUTCOME>a, b</OUTCOME>
  <PROPERTY>no equals sign</PROPERTY><PROPERTY>x = 1, y = 2</PROPERTY></VARIABLE>
<VARIABLE><NAME>var_1</NAME><OUTCOME>0</OUTCOME><OUTCOME>1</OUTCOME><OUTCOME>2</OUTCOME></VARIABLE>
<variable><name>var_2</name><outcome>0</outcome><outcome>1</outcome></variable>
<DEFINITION><FOR>var_0</FOR><GIVEN>var_2</GIVEN><GIVEN>var_1</GIVEN><TABLE><!-- rows -->{VALUES}</TABLE></DEFINITION>
<DEFINITION><FOR>var_1</FOR><TABLE>0.2 0.3 0.5</TABLE></DEFINITION>
<DEFINITION><FOR>var_2</FOR><TABLE>0.25 0.75</TABLE></DEFINITION>
</NETWORK></BIF>"""

VARIABLES = """network "a net" { property author = "x; y"; } /* variable old { } */
variable A { type discrete [2] { "süß, dry", n }; property at = (1, 2); } variable B { type discrete [2] { on off }; }
probability (A) { table 0.2 0.8; } // The rest differs.
"""
NET = """net { name = "x"; } % a node and its data
node A { label = "node one"; states = ("süß, dry" "n"); }
discrete node B { states = ("on" "off"); }
potential (A) { data = (0.2 0.8); }
potential (B | A) { data = ((0.9 0.1) % A=y 5
  (3e-1 0.7)); }"""
XDSL = """<?xml version="1.0" encoding="windows-1252"?><smile id="x"><nodes>
<cpt id="A"><state id="süß, dry"/><state id="n"/><probabilities>0.2 0.8</probabilities></cpt>
<cpt id="B"><state id="on"/><state id="off"/><parents>A</parents><probabilities> 0.9 0.1
  0.3 0.7</probabilities></cpt></nodes></smile>"""


@pytest.mark.parametrize(
    "text",
    [
        VARIABLES + 'probability ( B | A ) { ("süß, dry") 0.9, 0.1; default 0.3, 0.7; }',
        VARIABLES + 'probability ( "B" "A" ) { table 0.9 0.3 0.1 0.7 ; }',
        VARIABLES + "probability(b|a){default .9,.1;(n).3,.7}",
        NET,
        XDSL,
    ],
    ids=range(5),
)
def test_a_network_is_read_as_other_programs_write_it(text, tmp_path):
    (tmp_path / "network").write_text(text, encoding="cp1252")
    found = cs.compile(cs.read_network(tmp_path / "network")).infer({"B": "on"})
    assert_allclose(found["A"].sel(A_state="süß, dry"), 0.18 / (0.18 + 0.24))


@pytest.mark.parametrize("name", ["a.uai", "a.xml", "a.xdsl", "a.agrum", "a.bif", "a.bif.gz"])
def test_each_format_gives_the_same_network(name, tmp_path):
    tables = {"var_1": ([], [0.2, 0.3, 0.5]), "var_2": ([], [0.25, 0.75]), "var_0": (["var_2", "var_1"], CHILD)}
    bif = str(BIFWriter(declare(tables))).encode()
    content = {"uai": UAI.encode("utf-8-sig"), "xml": XML.encode("latin-1"), "bif": bif, "gz": gzip.compress(bif)}
    for ending, (parents, app) in {"xdsl": ("var_2 var_1", "GeNIe"), "agrum": ("var_1 var_2", "aGrUM 3.3.1")}.items():
        nodes = [("var_1", "012", "", "0.2 0.3 0.5"), ("var_2", "01", "", "0.25 0.75")]
        cpts = "".join(
            f'<cpt id="{node}">{"".join(map("<state id={!r}/>".format, states))}{above}'
            f"<probabilities>{values}</probabilities></cpt>"
            for node, states, above, values in [*nodes, ("var_0", "01", f"<parents>{parents}</parents>", VALUES)]
        )
        content[ending] = f'<smile id="x"><nodes>{cpts}</nodes><genie app="{app}"/></smile>'.encode()
    (tmp_path / name).write_bytes(content[name.rpartition(".")[2]])
    out = cs.compile(cs.read_network(tmp_path / name)).infer({"var_1": np.eye(3)})
    assert_allclose(out["var_0"], 0.25 * CHILD[0] + 0.75 * CHILD[1])
    assert name != "a.xml" or out["var_0_state"].values.tolist() == ["né", "a, b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (UAI[:-6], "ends before its last table"),
        (UAI.replace("BAYES", "MARKOV"), "Markov network"),
        (UAI.replace("1 1\n", "2 0 1\n"), "cycle"),
        (UAI.replace("1 2\n\n", "1 1\n\n"), "none or several: 'var_1', 'var_2'"),
        (XML.replace("0.2 0.3 0.5", "0.5 0.5"), "'var_1' has 2 values, but needs 3"),
        (XML.replace("<GIVEN>var_2", "<GIVEN>var2"), "Did you mean 'var_2'"),
        (XML.replace("DEFINITION", "PROBABILITY"), "not XMLBIF 0.3"),
        (XML[:-9], "line 10"),
        (VARIABLES + "probability (B | A) { (n) 0.3, 0.7; }", "needs 2 values given"),
        (VARIABLES + "probability (B | A) { (m) 1, 0; default 0.3, 0.7; }", "not states of its parents"),
        (NET.replace('states = ("on" "off");', ""), "discrete chance nodes"),
        (XDSL.replace("cpt", "noisymax"), "'A', 'B' are not plain tables"),
        ("a,b\n1,2\n", "not a BIF, XMLBIF, UAI"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "bad").write_text(text, encoding="latin-1")
    with pytest.raises(ValueError, match=f"Cannot read the network in .*bad: .*{message}"):
        cs.read_network(tmp_path / "bad")
