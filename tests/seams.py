"""An import-linter contract: code outside a sub-package imports only what its `__init__.py` lists."""

import ast

from importlinter import Contract, ContractCheck, fields, output

from tests import ROOT


def _offered(package):
    for node in ast.parse((ROOT.joinpath(*package) / "__init__.py").read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


def _imports(file):
    """Each imported name as a path, such as ("transport", "_link", "Link")."""
    for node in ast.walk(ast.parse((ROOT / file).read_text())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, tuple(alias.name.split("."))) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = (
                *(file.parts[: -node.level] if node.level else ()),
                *filter(None, (node.module or "").split(".")),
            )
            yield from ((node.lineno, (*base, alias.name)) for alias in node.names)


def breaches(file, open_packages):
    for line, path in _imports(file):
        for depth in range(2, len(path)):
            package = path[:depth]
            sealed = ROOT.joinpath(*package).is_dir() and not ".".join(package).startswith(open_packages)
            if sealed and file.parts[:depth] != package and path[depth] not in _offered(package):
                yield f"{file}:{line}: {'.'.join(package)} does not offer {path[depth]}"
                break


class Seams(Contract):
    open_packages = fields.ListField(subfield=fields.StringField())
    ignore_files = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        files = [
            file.relative_to(ROOT)
            for package in self.session_options["root_packages"]
            for file in sorted((ROOT / package).rglob("*.py"))
        ]
        found = [
            breach
            for file in files
            if str(file) not in self.ignore_files
            for breach in breaches(file, tuple(self.open_packages))
        ]
        return ContractCheck(kept=not found, metadata={"breaches": found})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach)
