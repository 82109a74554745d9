"""Runs the import check on small crates in which `b` uses `a`, and `a` may or may not use `b`."""

import tempfile
import unittest
from pathlib import Path

from import_cycles import faults

CRATE = {
    "lib.rs": "mod top;",
    "top/mod.rs": "mod a; mod b; pub use b::{B, B as Alias}; pub use c::*; pub struct Own;",
    "top/a.rs": "pub struct A;",
    "top/b.rs": "use super::a::A;\npub struct B;",
    "top/c.rs": "pub struct C(super::B);",
}


def check(changes: dict[str, str], order: tuple[str, ...] = ()) -> list[str]:
    with tempfile.TemporaryDirectory() as repository:
        for name, code in (CRATE | changes).items():
            file = Path(repository, "toy/src", name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code)
        return faults(Path(repository), {"toy::top": order})


class ImportCycles(unittest.TestCase):
    def test_a_cycle_names_a_line_for_each_import(self) -> None:
        expected = "cycle in toy::top: a -> b -> a\n  toy/src/top/a.rs:2: a uses b\n  toy/src/top/b.rs:1: b uses a"
        self.assertEqual(check({"top/a.rs": "\nuse super::b::B;"}), [expected])

    def test_every_spelling_of_an_import_counts(self) -> None:
        for code in [
            "use crate::{top::{Own, b::{self}}};",
            "use super::b::*;",
            "use super::B;",
            "use super::Alias as Other;",
            "use super::C;",
            "use super::*; fn f(_: B) {}",
            "use crate::top; fn f(_: top::b::B) {}",
            "fn f() { use super::b::B; }",
            "fn f() -> Vec<crate::top::b::B> { todo!() }",
            "fn f() { vec![super::b::B]; }",
            "macro_rules! m { () => { $crate::top::b::B } }",
            "mod inner { use super::super::B; }",
            "#[cfg(not(test))] use super::B;",
            "#[cfg(test)] mod tests; use super::B;",
        ]:
            with self.subTest(code):
                self.assertEqual(len(check({"top/a.rs": code})), 1)

    def test_a_module_stands_for_the_files_below_it(self) -> None:
        self.assertEqual(len(check({"top/a/undeclared.rs": "use crate::top::B;"})), 1)

    def test_what_is_no_import_of_a_sibling_passes(self) -> None:
        for code in [
            "use super::Own;",
            "use super::*; fn f(b: Own) {}",
            '/// See [`super::b::B`].\nconst TEXT: &str = "super::b::B";',
            "#[cfg(test)] mod tests { use crate::top::B; }",
            "#[cfg(all(test, unix))] #[inline] fn f(_: super::B) {}",
        ]:
            with self.subTest(code):
                self.assertEqual(check({"top/a.rs": code}), [])
        self.assertEqual(check({"top/a.rs": "#[cfg(test)] mod made_up;", "top/a/made_up.rs": "use crate::top::B;"}), [])

    def test_an_order_holds_through_other_modules(self) -> None:
        self.assertEqual(check({}, ("c", "a")), [])
        self.assertIn("wrong direction in toy::top: c -> b -> a", check({}, ("a", "c"))[0])
        self.assertEqual(check({}, ("gone",)), ["no module toy::top::gone, which an order names"])


if __name__ == "__main__":
    unittest.main()
