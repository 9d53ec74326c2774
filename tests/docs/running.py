"""Runs a page's samples in order and in one namespace, as a reader would paste them into one session."""

import ast
import asyncio
import contextlib
import inspect
import os
import sys
import types

from tests.docs.preludes import NOT_RUN, PRELUDES, Done, Scene

from . import pages


def run_page(parent, page, folder):
    """In a process of its own. Returns the lines of the samples that it has run."""
    os.chdir(folder)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    ran = []
    for sample in pages.samples(page):
        _compile(page, sample.line, sample.code)
        if _for(sample, page, NOT_RUN):
            continue
        with contextlib.ExitStack() as stack:
            scene = Scene(sample.code, vars(module), stack)
            for prelude in _for(sample, page, PRELUDES):
                prelude(scene)
            with contextlib.suppress(Done):
                result = eval(_compile(page, sample.line, scene.code), scene.names)
                if inspect.iscoroutine(result):
                    asyncio.run(result)
            scene.finish()
        ran.append(sample.line)
    return ran


def _for(sample, page, table):
    return [value for (name, text), value in table.items() if name == page.name and text in sample.code]


def _compile(page, line, code):
    """With the page's own line numbers, for the traceback."""
    return compile("\n" * line + code, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
