import ast
from pathlib import Path

import decentralized.protocol

# A list of what may be imported, since the ways to a socket, a file or a clock are too many to name.
PURE = {"collections", "dataclasses", "enum", "functools", "itertools", "math", "typing"}
PURE |= {"hashlib", "contextlib", "ipaddress", "re", "msgpack", "nacl", "networkx", "pydantic", "zlib"}
OURS = {"protocol", "codecs", "topology", "settings", "errors"}


def syntax():
    for path in Path(decentralized.protocol.__file__).parent.rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def test_the_protocol_imports_no_socket_file_or_clock():
    names = {node.module for node in syntax() if isinstance(node, ast.ImportFrom)}
    names |= {alias.name for node in syntax() if isinstance(node, ast.Import) for alias in node.names}
    packages = {name.removeprefix("decentralized.").partition(".")[0] for name in names}
    assert "msgpack" in packages and packages <= PURE | OURS


def test_nor_does_it_reach_one_through_a_builtin():
    names = {node.id for node in syntax() if isinstance(node, ast.Name)}
    assert "len" in names and not names & {"open", "print", "input", "__import__", "eval", "exec"}
