//! Runs a [`Program`].

use std::cmp::Ordering;

use half::f16;
use ignis_cuda::sys::{CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_INVALID_PTX, CUDA_ERROR_MISALIGNED_ADDRESS};

use super::*;
use crate::Outcome;
use crate::audit::violation;
use crate::space::View;

struct Block<'a> {
    code: &'a [Instruction],
    registers: Vec<u64>,
    shared: Vec<u8>,
    global: &'a mut View,
}

impl Program {
    pub fn run(&self, blocks: u32, threads: u32, arguments: &[u64], global: &mut View) -> Outcome {
        let mut block = Block { code: &self.code, registers: self.registers.clone(), shared: vec![], global };
        block.registers[FIRST_PARAMETER..][..arguments.len()].copy_from_slice(arguments);
        block.registers[BLOCKS] = blocks.into();
        for index in 0..blocks {
            block.registers[BLOCK] = index.into();
            block.shared = vec![0xcd; self.shared_bytes];
            let (mut waiting, mut saved) = (Vec::new(), Vec::new());
            for thread in 0..threads.into() {
                block.registers[THREAD] = thread;
                if let Some(resume) = block.run_thread(0)? {
                    waiting.push((thread, resume));
                    saved.extend(self.live_at_barrier.iter().map(|&register| block.registers[register]));
                }
            }
            for ((thread, resume), values) in
                waiting.into_iter().zip(saved.chunks(self.live_at_barrier.len()))
            {
                block.registers[THREAD] = thread;
                for (&register, &value) in self.live_at_barrier.iter().zip(values) {
                    block.registers[register] = value;
                }
                block.run_thread(resume)?;
            }
        }
        Ok(())
    }
}

impl Block<'_> {
    /// Runs until the thread returns, or reaches the barrier and says where to go on.
    fn run_thread(&mut self, mut next: usize) -> Outcome<Option<usize>> {
        loop {
            let Instruction { opcode, kind, ref operands } = self.code[next];
            next += 1;
            let raw = |index: usize| self.registers[operands[index]];
            let result = match opcode {
                Opcode::Move => kind.fit(raw(1)),
                Opcode::Pack => {
                    let half = Kind::Unsigned(kind.bits() / 2);
                    half.fit(raw(1)) | half.fit(raw(2)) << half.bits()
                }
                Opcode::Unpack => {
                    let whole = kind.fit(raw(2));
                    self.registers[operands[1]] = whole >> (kind.bits() / 2);
                    whole
                }
                Opcode::Convert(from) => convert(kind, from, from.fit(raw(1)))?,
                Opcode::Binary(operator) => binary(operator, kind, kind.fit(raw(1)), kind.fit(raw(2)))?,
                Opcode::MultiplyWide => kind.fit(raw(1)).wrapping_mul(kind.fit(raw(2))),
                Opcode::Compare(holds) => u64::from(match order(kind, kind.fit(raw(1)), kind.fit(raw(2))) {
                    Some(Ordering::Less) => holds.less,
                    Some(Ordering::Equal) => holds.equal,
                    Some(Ordering::Greater) => holds.greater,
                    None => false,
                }),
                Opcode::Select => raw(if raw(3) != 0 { 1 } else { 2 }),
                Opcode::ExtractBits => kind.fit(raw(1)) >> raw(2) & ((1 << raw(3)) - 1),
                Opcode::Permute => permute(kind.fit(raw(1)) | raw(2) << 32, raw(3)),
                Opcode::Load(access) => {
                    self.transfer(access, kind, operands[access.lanes], &operands[..access.lanes], false)?;
                    continue;
                }
                Opcode::Store(access) => {
                    self.transfer(access, kind, operands[0], &operands[1..=access.lanes], true)?;
                    continue;
                }
                Opcode::Branch(target) => {
                    next = if raw(0) != 0 { target } else { next };
                    continue;
                }
                Opcode::Barrier => return Ok(Some(next)),
                Opcode::Return => return Ok(None),
            };
            self.registers[operands[0]] = result;
        }
    }

    fn transfer(
        &mut self,
        access: Access,
        kind: Kind,
        base: Register,
        lanes: &[Register],
        store: bool,
    ) -> Outcome {
        let address = self.registers[base].wrapping_add_signed(access.offset);
        let width = kind.bits() as usize / 8;
        let bytes = width * lanes.len();
        if address & (bytes as u64 - 1) != 0 {
            let what = format!("a kernel accessed {bytes} bytes at the unaligned {address:#x}");
            return Err(violation(CUDA_ERROR_MISALIGNED_ADDRESS, what));
        }
        let start = if access.shared {
            let range = self.shared.get_mut(address as usize..).and_then(|rest| rest.get_mut(..bytes));
            let outside =
                || violation(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel overran its shared memory".into());
            range.ok_or_else(outside)?.as_mut_ptr()
        } else {
            self.global.reach(address, bytes as u64, store)?
        };
        for (index, &register) in lanes.iter().enumerate() {
            let (memory, value) = (start.wrapping_add(index * width), &mut self.registers[register]);
            // SAFETY: the range was checked above, and a register is little-endian and at least as wide.
            unsafe {
                if store {
                    memory.copy_from_nonoverlapping((&raw const *value).cast(), width);
                } else {
                    memory.copy_to_nonoverlapping((&raw mut *value).cast(), width);
                    *value = kind.fit(*value);
                }
            }
        }
        Ok(())
    }
}

fn unsupported() -> u32 {
    violation(CUDA_ERROR_INVALID_PTX, "a kernel divided by zero, or used an unknown operation".into())
}

// GPUs make NaNs with every payload bit set, unlike CPUs, and the kernel must cope with that.

fn single(value: f32) -> u64 {
    if value.is_nan() { 0x7fff_ffff } else { value.to_bits().into() }
}

fn double(value: f64) -> u64 {
    if value.is_nan() { u64::MAX } else { value.to_bits() }
}

fn convert(to: Kind, from: Kind, value: u64) -> Outcome<u64> {
    Ok(match (to, from) {
        (Kind::Float(32), Kind::Float(16)) => single(f16::from_bits(value as u16).to_f32()),
        (Kind::Float(16), Kind::Float(32)) => f16::from_f32(f32::from_bits(value as u32)).to_bits().into(),
        (Kind::Float(32), Kind::Unsigned(_)) => single(value as f32),
        (Kind::Float(64), Kind::Unsigned(_)) => double(value as f64),
        (Kind::Float(_), _) | (_, Kind::Float(_)) => return Err(unsupported()),
        _ => to.fit(value),
    })
}

#[inline]
fn order(kind: Kind, a: u64, b: u64) -> Option<Ordering> {
    match kind {
        Kind::Unsigned(_) => Some(a.cmp(&b)),
        Kind::Signed(_) => Some((a as i64).cmp(&(b as i64))),
        Kind::Float(32) => f32::from_bits(a as u32).partial_cmp(&f32::from_bits(b as u32)),
        Kind::Float(_) => f64::from_bits(a).partial_cmp(&f64::from_bits(b)),
    }
}

#[inline]
fn binary(operator: Binary, kind: Kind, a: u64, b: u64) -> Outcome<u64> {
    macro_rules! float {
        ($a:expr, $b:expr) => {
            match operator {
                Binary::Add => $a + $b,
                Binary::Mul => $a * $b,
                Binary::Div => $a / $b,
                _ => return Err(unsupported()),
            }
        };
    }
    let signed = matches!(kind, Kind::Signed(_));
    Ok(kind.fit(match (kind, operator) {
        (Kind::Float(32), _) => single(float!(f32::from_bits(a as u32), f32::from_bits(b as u32))),
        (Kind::Float(_), _) => double(float!(f64::from_bits(a), f64::from_bits(b))),
        (_, Binary::Add) => a.wrapping_add(b),
        (_, Binary::Sub) => a.wrapping_sub(b),
        (_, Binary::Mul) => a.wrapping_mul(b),
        (_, Binary::Div) if signed => (a as i64).checked_div(b as i64).ok_or_else(unsupported)? as u64,
        (_, Binary::Div) => a.checked_div(b).ok_or_else(unsupported)?,
        (_, Binary::Min) if order(kind, a, b) == Some(Ordering::Less) => a,
        (_, Binary::Max) if order(kind, a, b) == Some(Ordering::Greater) => a,
        (_, Binary::Min | Binary::Max) => b,
        (_, Binary::And) => a & b,
        (_, Binary::Or) => a | b,
        (_, Binary::Xor) => a ^ b,
        (_, Binary::Shl) => a.unbounded_shl(b as u32),
        (_, Binary::Shr) if signed => (a as i64).unbounded_shr(b as u32) as u64,
        (_, Binary::Shr) => a.unbounded_shr(b as u32),
    }))
}

/// Each of the selector's four nibbles picks one of eight bytes, or with its top bit that byte's sign.
fn permute(bytes: u64, selector: u64) -> u64 {
    let pick = |index: usize| {
        let nibble = selector >> (4 * index);
        let byte = bytes.to_le_bytes()[nibble as usize & 7];
        if nibble & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    };
    u32::from_le_bytes(std::array::from_fn(pick)).into()
}
