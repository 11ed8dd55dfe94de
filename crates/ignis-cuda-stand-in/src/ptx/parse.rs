//! Turns PTX text into a [`Program`].

#![forbid(unsafe_code)]

use std::collections::HashMap;

use super::*;

#[derive(Default)]
struct Parser<'a> {
    program: Program,
    registers: HashMap<&'a str, Register>,
    labels: HashMap<&'a str, usize>,
    /// Each branch, and the label that it names.
    branches: Vec<(usize, &'a str)>,
}

impl Program {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut parser = Parser::default();
        for name in ["%tid.x", "%ctaid.x", "%nctaid.x"] {
            parser.define(name, 0);
        }
        for line in text.lines().map(str::trim) {
            parser.line(line).ok_or_else(|| format!("cannot interpret the PTX line `{line}`"))?;
        }
        parser
            .finish()
            .ok_or_else(|| "the PTX has an unknown label, or no single barrier near its start".into())
    }
}

impl<'a> Parser<'a> {
    fn define(&mut self, name: &'a str, value: u64) -> Register {
        self.program.registers.push(value);
        self.registers.insert(name, self.program.registers.len() - 1);
        self.program.registers.len() - 1
    }

    fn line(&mut self, line: &'a str) -> Option<()> {
        let words: Vec<&str> = line
            .split([' ', '\t', ',', ';', '{', '}', '[', ']', '('])
            .filter(|word| !word.is_empty())
            .collect();
        match words[..] {
            [] | [")" | "//" | ".version" | ".target" | ".address_size" | ".global" | ".reg", ..] => {}
            [".minnctapersm" | ".pragma", ..] => {}
            [".visible", ".entry", name] => self.program.name = name.into(),
            [".maxntid", threads, "1", "1"] => self.program.most_threads = threads.parse().ok()?,
            [".param", ".u64", name] => {
                self.define(name, 0);
                self.program.parameters += 1;
            }
            [".shared", .., name, bytes] if self.program.shared_bytes == 0 => {
                self.define(name, 0);
                self.program.shared_bytes = bytes.parse().ok()?;
            }
            [label] if label.ends_with(':') => {
                self.labels.insert(label.trim_end_matches(':'), self.program.code.len());
            }
            ["bra" | "bra.uni", label] => self.branch("1", label)?,
            [guard, "bra", label] => self.branch(guard.strip_prefix('@')?, label)?,
            [mnemonic, ref operands @ ..] => self.instruction(line, mnemonic, operands)?,
        }
        Some(())
    }

    fn branch(&mut self, condition: &'a str, label: &'a str) -> Option<()> {
        self.branches.push((self.program.code.len(), label));
        self.push(Opcode::Branch(0), Kind::Unsigned(64), &[condition])
    }

    fn instruction(&mut self, line: &str, mnemonic: &str, operands: &[&'a str]) -> Option<()> {
        let parts: Vec<&str> = mnemonic.split('.').filter(|&part| part != "volatile").collect();
        let (opcode, kind) = match parts[..] {
            ["ret"] => (Opcode::Return, "b32"),
            ["bar", "sync"] => (Opcode::Barrier, "b32"),
            ["mov", kind] if line.contains("},") => (Opcode::Unpack, kind),
            ["mov", kind] if line.contains('}') => (Opcode::Pack, kind),
            ["mov", kind] | ["ld", "param", kind] => (Opcode::Move, kind),
            ["cvt", to, from] | ["cvt", "rn", to, from] => (Opcode::Convert(kind_named(from)?), to),
            ["mul", "wide", kind] => (Opcode::MultiplyWide, kind),
            ["setp", test, kind] => (Opcode::Compare(comparison_named(test)?), kind),
            ["selp", kind] => (Opcode::Select, kind),
            ["bfe", kind @ "u32"] => (Opcode::ExtractBits, kind),
            ["prmt", kind] => (Opcode::Permute, kind),
            [direction @ ("ld" | "st"), space @ ("global" | "shared"), .., kind] => {
                let access = Access {
                    shared: space == "shared",
                    lanes: operands.len() - 1,
                    offset: (operands.iter().find_map(|operand| operand.split_once('+')))
                        .map_or(Some(0), |(_, offset)| offset.parse().ok())?,
                };
                (if direction == "ld" { Opcode::Load(access) } else { Opcode::Store(access) }, kind)
            }
            [name, kind] | [name, "lo" | "rn", kind] => (Opcode::Binary(name.parse().ok()?), kind),
            _ => return None,
        };
        self.push(opcode, kind_named(kind)?, operands)
    }

    fn push(&mut self, opcode: Opcode, kind: Kind, names: &[&'a str]) -> Option<()> {
        let mut operands = [0; 5];
        for (index, name) in names.iter().enumerate() {
            *operands.get_mut(index)? = self.register(name.split('+').next()?)?;
        }
        self.program.code.push(Instruction { opcode, kind, operands });
        Some(())
    }

    fn register(&mut self, name: &'a str) -> Option<Register> {
        if let Some(&register) = self.registers.get(name) {
            return Some(register);
        }
        let value = match name.split_at_checked(2) {
            Some(("0f" | "0d" | "0x", digits)) => u64::from_str_radix(digits, 16).ok()?,
            _ if name.starts_with('%') && name.ends_with(|last: char| last.is_ascii_digit()) => 0,
            _ => name.parse::<i64>().ok()? as u64,
        };
        Some(self.define(name, value))
    }

    fn finish(mut self) -> Option<Program> {
        let code = &mut self.program.code;
        let barrier = code.iter().position(|instruction| instruction.opcode == Opcode::Barrier)?;
        if code[barrier + 1..].iter().any(|instruction| instruction.opcode == Opcode::Barrier) {
            return None;
        }
        for (index, label) in self.branches {
            let target =
                self.labels.get(label).filter(|&&target| (index < barrier) == (target <= barrier))?;
            code[index].opcode = Opcode::Branch(*target);
        }
        self.program.live_at_barrier = code[..barrier].iter().flat_map(|it| it.operands).collect();
        self.program.live_at_barrier.sort_unstable();
        self.program.live_at_barrier.dedup();
        Some(self.program)
    }
}

fn kind_named(name: &str) -> Option<Kind> {
    let (letter, bits) = name.split_at_checked(1)?;
    let bits = bits.parse().ok()?;
    match letter {
        "b" | "u" => Some(Kind::Unsigned(bits)),
        "s" => Some(Kind::Signed(bits)),
        "f" => Some(Kind::Float(bits)),
        _ => None,
    }
}

fn comparison_named(name: &str) -> Option<Comparison> {
    let (less, equal, greater) = match name {
        "eq" => (false, true, false),
        "ne" => (true, false, true),
        "lt" => (true, false, false),
        "le" => (true, true, false),
        "gt" => (false, false, true),
        "ge" => (false, true, true),
        "num" => (true, true, true),
        _ => return None,
    };
    Some(Comparison { less, equal, greater })
}
