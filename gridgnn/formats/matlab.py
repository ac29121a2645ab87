"""The variables that a MATPOWER case file sets. It reads literals and arithmetic, and runs no code."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.errors import GridError
from gridgnn.formats.matlab_names import BINARY, COLUMN_NAMES, CONSTANTS, FUNCTIONS, PRECEDENCE

MAX_VALUES = 200_000_000  # that all of a file's operations may compute
_NUMBER = r"(?:\d+(?:\.(?![*/^']|\.\.)\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_TOKEN = re.compile(
    rf"(?P<skip>[ \t]+|[%#].*|\.\.\..*\n?)|(?P<number>{_NUMBER})"
    r"|(?P<name>[A-Za-z]\w*(?:\.[A-Za-z]\w*)*)"
    r"""|(?P<text>(?<![\w)\]}.'])'(?:[^'\n]|'')*+'|"(?:[^"\n]|"")*+")|(?P<sign>\.[*/^']|[=~!<>]=|&&|\|\||(?s:.))"""
)
# A row of numbers alone, as nearly all are. It is read in one step.
_PLAIN_ROW = re.compile(rf"[ \t]*((?:[+-]?(?:{_NUMBER}|Inf|NaN)(?:[ \t]*,[ \t]*|[ \t]+|(?=[;\n%])))++)(?=[;\n%])")
_BLOCK_COMMENT = re.compile(r"^[ \t]*[%#]([{}])[ \t]*$", re.M)
_ENDS = (";", ",", "\n", "")
_BLOCKS = ("if", "for", "while", "switch", "try", "parfor")
_BLOCK_ENDS = ("end", "endif", "endfor", "endwhile", "endswitch", "end_try_catch")


class Token(NamedTuple):
    kind: str
    text: str  # empty at the end of the file
    start: int
    end: int
    after_space: bool


def read_variables(text: str, source: str) -> tuple[list[str], dict[str, Any]]:
    """The function's outputs, and every variable by its dotted name: a matrix, a text or a list of those."""
    script = _Script(_without_block_comments(text), source)
    try:
        with np.errstate(all="ignore"):
            script.run()
    except RecursionError:
        raise script.error("its brackets are nested too deeply") from None
    return script.outputs, script.variables


def _without_block_comments(text: str) -> str:
    """They nest. Their lines stay, empty, so that messages count lines as an editor does."""
    parts = []
    depth = 0
    start = 0
    for mark in _BLOCK_COMMENT.finditer(text):
        if mark[1] == "{" and not depth:
            parts.append(text[start : mark.start()])
            start = mark.start()
        if mark[1] == "}" and depth == 1:
            parts.append("\n" * text.count("\n", start, mark.end()))
            start = mark.end()
        depth = max(depth + (1 if mark[1] == "{" else -1), 0)
    return "".join([*parts, "" if depth else text[start:]])


class _Script:
    def __init__(self, text: str, source: str) -> None:
        self.text, self.source = text, source
        self.variables: dict[str, Any] = {}
        self.outputs: list[str] = []
        self.computed, self.has_returned = 0, False
        self.sizes: list[int] = []  # what `end` means, in each index that is being read
        self.token = self._token_at(0)

    def error(self, cause: str) -> GridError:
        line = self.text.count("\n", 0, self.token.start) + 1
        return GridError(f"{self.source}, line {line}: {cause}.")

    def unsupported(self, what: str) -> GridError:
        return self.error(f"{what} is not evaluated. Load the case in MATPOWER, and write it again with savecase")

    def _token_at(self, start: int) -> Token:
        position = start
        while match := _TOKEN.match(self.text, position):
            if match.lastgroup != "skip":
                return Token(str(match.lastgroup), match[0], position, match.end(), position > start)
            position = match.end()
        return Token("sign", "", position, position, False)

    def take(self) -> Token:
        taken = self.token
        self.token = self._token_at(self.token.end)
        return taken

    def takes(self, *texts: str) -> bool:
        if is_there := self.token.text in texts:
            self.take()
        return is_there

    def expect(self, text: str) -> None:
        if not self.takes(text):
            raise self.unexpected()

    def unexpected(self) -> GridError:
        return self.unsupported(repr(self.token.text)) if self.token.text else self.error("the file ends too early")

    def run(self) -> None:
        self._skip_ends()
        if self.takes("function"):
            header = []
            while self.token.text not in ("\n", ";", ""):
                header.append(self.take().text)
            self.outputs = [word for word in header[: header.index("=") if "=" in header else 0] if word.isidentifier()]
        self._block()
        self.takes("end", "endfunction")
        self._skip_ends()
        if self.token.text not in ("", "function"):  # a further function is never called
            raise self.unexpected()

    def _skip_ends(self) -> None:
        while self.token.text and self.takes(*_ENDS):
            pass

    def _block(self) -> None:
        """Up to the word that ends it."""
        while True:
            self._skip_ends()
            if self.token.text in ("", "else", "elseif", "function", "endfunction", *_BLOCK_ENDS):
                return
            if self.takes("return"):
                self.token = self._token_at(len(self.text))
                self.has_returned = True
            elif self.takes("if"):
                self._branches()
            else:
                self._statement()

    def _branches(self) -> None:
        is_done, word = False, "if"
        while word in ("if", "elseif", "else"):
            is_chosen = not is_done and (word == "else" or _is_true(self._numbers(self._expression())))
            if is_chosen:
                self._block()
            else:
                self._skip_block()
            if self.token.text not in ("else", "elseif", *_BLOCK_ENDS) and not self.has_returned:
                raise self.error("an if has no end")
            is_done = is_done or is_chosen
            word = self.take().text

    def _skip_block(self) -> None:
        blocks = brackets = 0
        while blocks or brackets or self.token.text not in ("else", "elseif", *_BLOCK_ENDS):
            if not (word := self.take().text):
                raise self.unexpected()
            brackets += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
            blocks += 0 if brackets else (word in _BLOCKS) - (word in _BLOCK_ENDS)

    def _statement(self) -> None:
        if self.token.text in _BLOCKS:
            raise self.unsupported(f"a block of {self.token.text}")
        if self.takes("define_constants"):
            self.variables |= {name: _matrix(own) for names in COLUMN_NAMES.values() for name, own in names.items()}
        elif self.takes("["):
            self._name_columns()
        else:
            self._assign()
        if self.token.text not in _ENDS:
            raise self.unexpected()

    def _name_columns(self) -> None:
        """[PQ, PV, …] = idx_bus."""
        names = []
        while not self.takes("]"):
            if self.token.kind != "name" and self.token.text not in (",", "~"):
                raise self.unexpected()
            names += [word] if (word := self.take().text) != "," else []
        self.expect("=")
        if self.token.text not in COLUMN_NAMES:
            raise self.unexpected()
        self.variables |= dict(zip(names, map(_matrix, COLUMN_NAMES[self.take().text].values()), strict=False))
        if self.takes("("):
            self.expect(")")

    def _assign(self) -> None:
        if self.token.kind != "name":
            raise self.unexpected()
        name = self.take().text
        if self.takes("="):
            self.variables[name] = self._expression()
            return
        if self.token.text != "(" or name not in self.variables:
            raise self.unsupported(name)
        target = self._counted(self._numbers(self.variables[name]).copy())
        places = self._places(target)
        self.expect("=")
        value = self._numbers(self._expression())
        shape = target[places].shape
        if not value.size and target[places].size:
            raise self.unsupported(f"deleting part of {name}")
        if value.size != 1 and np.squeeze(value).shape != np.squeeze(target[places]).shape:
            raise self.unsupported(f"putting {value.size} values into {np.prod(shape)} places of {name}")
        target[places] = value.item() if value.size == 1 else value.reshape(shape)
        self.variables[name] = target

    def _places(self, matrix: Array) -> tuple[Array, ...]:
        """From (rows, columns), or from one index that counts down the columns."""
        self.expect("(")
        opening = self.token
        is_pair = self._has_two_indices()
        self.token = opening
        if not is_pair:
            flat = self._index(matrix.size, ")")
            return np.unravel_index(flat[None] if len(matrix) == 1 else flat[:, None], matrix.shape, order="F")
        rows, columns = self._index(len(matrix), ","), self._index(matrix.shape[1], ")")
        self._count(len(rows) * len(columns))
        return np.ix_(rows, columns)

    def _has_two_indices(self) -> bool:
        depth = 0
        while (word := self.take().text) and (depth or word not in (",", ")")):
            depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        return word == ","

    def _index(self, size: int, closing: str) -> Array:
        self.sizes.append(size)
        index = np.arange(1, size + 1) if self.takes(":") else self._value_of(self._expression()).ravel(order="F")
        self.sizes.pop()
        self.expect(closing)
        index = np.flatnonzero(index) + 1 if index.dtype == bool else index
        if not np.isin(index, np.arange(1, size + 1)).all():
            raise self.unsupported(f"an index outside 1 to {size}")
        return index.astype(int) - 1

    def _expression(self, level: int = 0, in_brackets: bool = False) -> Any:
        """Of the operators that bind at least this tightly."""
        left = self._operand(in_brackets)
        while PRECEDENCE.get(self.token.text, -1) >= level and not (in_brackets and self._starts_a_cell()):
            sign = self.take().text
            right = self._expression(PRECEDENCE[sign] + 1, in_brackets)
            if sign != ":":
                left = self._combined(sign, self._numbers(left), self._numbers(right))
            elif self.takes(":"):
                left = self._range(left, right, self._expression(PRECEDENCE[":"] + 1, in_brackets))
            else:
                left = self._range(left, _matrix(1), right)
        return left

    def _starts_a_cell(self) -> bool:
        """[1 -2] has two cells, and [1 - 2] has one."""
        return self.token.text in "+-" and self.token.after_space and not self._token_at(self.token.end).after_space

    def _combined(self, sign: str, left: Array, right: Array) -> Array:
        needs_a_number = {"*": min(left.size, right.size), "/": right.size, "^": max(left.size, right.size)}
        if needs_a_number.get(sign, 1) > 1:
            raise self.unsupported(f"{sign} between matrices")
        try:
            self._count(int(np.prod(np.broadcast_shapes(left.shape, right.shape))))
        except ValueError:
            raise self.error(f"the two sides of {sign} differ in size") from None
        return BINARY[sign](left, right)

    def _range(self, *parts: Any) -> Array:
        if any(self._numbers(part).size != 1 or not np.isfinite(part).all() for part in parts):
            raise self.unsupported("a range that is not of numbers")
        first, step, last = (self._numbers(part).item() for part in parts)
        length = max(int(min((last - first) / step + 1e-10, MAX_VALUES) // 1) + 1, 0) if step else 0
        self._count(length)
        return first + step * np.arange(length)[None]

    def _operand(self, in_brackets: bool) -> Any:
        if self.token.text in ("+", "-", "~", "!"):
            sign = self.take().text
            signed = self._numbers(self._expression(PRECEDENCE["^"], in_brackets))
            return self._counted(signed if sign == "+" else -signed if sign == "-" else signed == 0)
        value: Any = self._primary(in_brackets)
        while self.takes("'", ".'"):
            value = value if isinstance(value, list) else self._value_of(value).T
        return value

    def _primary(self, in_brackets: bool) -> Any:
        if self.token.text in ("[", "{"):
            return self._table()
        if self.takes("("):
            value = self._expression()
            self.expect(")")
            return value
        if self.token.kind == "sign":
            raise self.unexpected()
        token = self.take()
        if token.kind == "number":
            return _matrix(float(token.text))
        if token.kind == "text":
            return token.text[1:-1].replace(2 * token.text[0], token.text[0])
        return self._named(token.text, self.token.text == "(" and not (in_brackets and self.token.after_space))

    def _named(self, name: str, has_arguments: bool) -> Any:
        if name in self.variables and not has_arguments:
            return self.variables[name]
        if name in self.variables:
            matrix = self._value_of(self.variables[name])
            return matrix[self._places(matrix)]
        if name in FUNCTIONS and has_arguments:
            return self._applied(FUNCTIONS[name])
        if name == "end" and self.sizes:
            return _matrix(self.sizes[-1])
        if name in CONSTANTS:
            return np.array([[CONSTANTS[name]]])
        raise self.unsupported(name)

    def _applied(self, function: Callable[[Array], Array]) -> Array:
        self.expect("(")
        argument = self._numbers(self._expression())
        self.expect(")")
        return self._counted(function(argument))

    def _table(self) -> Array | list[Any]:
        """A matrix in square brackets, or a list in curly ones."""
        opening = self.take()
        closing = "]" if opening.text == "[" else "}"
        rows = []
        cells = []
        while not self.takes(closing):
            if self.takes(";", "\n", ","):
                continue
            if closing == "}":
                cells.append(self._expression(0, True))
                continue
            rows.append(self._row())
            if rows[-1].size and rows[0].size and rows[-1].shape[1] != rows[0].shape[1]:
                raise self.error(
                    f"this row has {rows[-1].shape[1]} values, and the table's first has {rows[0].shape[1]}"
                )
        if closing == "}":
            return cells
        filled = [row for row in rows if row.size]
        return np.concatenate(filled) if filled else np.zeros((0, 0))

    def _row(self) -> Array:
        if plain := _PLAIN_ROW.match(self.text, self.token.start):
            self.token = self._token_at(plain.end())
            return self._counted(np.array([plain[1].replace(",", " ").split()], float))
        cells = []
        while self.token.text not in (";", "\n", "]"):
            cells.append(self._counted(self._value_of(self._expression(0, True))))
            self.takes(",")
        filled = [cell for cell in cells if cell.size] or [np.zeros((0, 0))]
        if len({len(cell) for cell in filled}) > 1:
            raise self.error("the cells of this row differ in height")
        return np.concatenate(filled, axis=1)

    def _value_of(self, value: Any) -> Array:
        if not isinstance(value, np.ndarray):
            raise self.unsupported(f"{value!r:.40} in place of numbers")
        return value

    def _numbers(self, value: Any) -> Array:
        return self._value_of(value).astype(float, copy=False)

    def _counted(self, value: Array) -> Array:
        self._count(value.size)
        return value

    def _count(self, values: int) -> None:
        self.computed += values
        if self.computed > MAX_VALUES:
            raise self.error(f"the file computes more than {MAX_VALUES:,} values, which is the limit")


def _matrix(number: float) -> Array:
    return np.array([[number]], float)


def _is_true(values: Array) -> bool:
    return bool(values.size and values.all())
