//! Reads LLD's link map, and names its sections of code as a linker script does.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex_lite::Regex;

/// The parts of a mangled name that differ from one build to the next: a crate's hash, an offset
/// that depends on its length, and the number that LLVM appends.
static VARYING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(Cs)[[:alnum:]]{8,11}_|(B)[[:alnum:]]{0,2}_|\.[0-9]+$").expect("it is well-formed")
});

/// The input section of each function, by the function's address.
pub struct LinkMap<'a>(BTreeMap<u64, (&'a str, &'a str)>);

impl<'a> LinkMap<'a> {
    /// A line has two addresses, a size and an alignment. Then comes an output section, an input
    /// section as `FILE:(NAME)`, or a symbol in that.
    pub fn parse(text: &'a str) -> Self {
        let (mut functions, mut section) = (BTreeMap::new(), None);
        for line in text.lines() {
            let [address, _, size, _, name] = line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                continue;
            };
            let Ok(address) = u64::from_str_radix(address, 16) else { continue };
            if let Some((file, name)) = name.strip_suffix(')').and_then(|it| it.rsplit_once(":(")) {
                section = name.starts_with(".text").then_some((file, name));
            } else if name.starts_with('.') {
                section = None;
            } else if size != "0" {
                functions.extend(section.map(|section| (address, section)));
            }
        }
        Self(functions)
    }

    /// Their addresses, in ascending order.
    pub fn functions(&self) -> Vec<u64> {
        self.0.keys().copied().collect()
    }

    /// Rust has a section for each function, and a C library one for each member.
    pub fn pattern_of(&self, function: u64) -> Option<String> {
        let (file, section) = *self.0.get(&function)?;
        if section.contains("._R") {
            return Some(format!("*({})", VARYING.replace_all(section, "${1}${2}*")));
        }
        let file = file.rsplit('/').next()?;
        Some(match file.strip_suffix(')').and_then(|it| it.split_once(".a(")) {
            Some((archive, member)) => format!("*{archive}.a:{member}({section})"),
            None if section == ".text" && !file.contains('(') => format!("*/{file}({section})"),
            None if section == ".text" => return None,
            None => format!("*({section})"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAP: &str = "
        VMA LMA Size Align Out In Symbol
        10 10 8 1 .rodata
        10 10 8 1         /x/a.o:(.rodata.table)
        10 10 8 1                 table
        20 20 60 16 .text
        20 20 10 16         /x/a.o:(.text._RNvCs1a2B3c4D5e6_4demo3runB2_.17)
        20 20 10 1                 _RNvCs1a2B3c4D5e6_4demo3runB2_.17
        30 30 50 16         /usr/lib/libc.a(malloc.o):(.text)
        30 30 20 1                 malloc
        50 50 30 1                 free";

    #[test]
    fn functions_get_patterns_that_outlast_a_build() {
        let map = LinkMap::parse(MAP);
        assert_eq!(map.functions(), [0x20, 0x30, 0x50]);
        assert_eq!(map.pattern_of(0x20).unwrap(), "*(.text._RNvCs*4demo3runB**)");
        assert_eq!(map.pattern_of(0x50).unwrap(), "*libc.a:malloc.o(.text)");
    }
}
