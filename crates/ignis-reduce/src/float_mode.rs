//! Sets aside the calling thread's floating-point mode.

/// Runs `work` with subnormals kept, rounding to nearest and exceptions masked.
///
/// `work` must be opaque to the compiler, such as a call through a pointer, so that no arithmetic moves out.
#[inline]
pub fn with_default(work: impl FnOnce()) {
    let theirs = register::read();
    let ours = theirs & !register::MODE_BITS | register::DEFAULT;
    if theirs == ours {
        return work();
    }
    register::write(ours);
    work();
    register::write(theirs);
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub const MODE_BITS: u32 = 0xffc0;
    pub const DEFAULT: u32 = 0x1f80;

    #[inline]
    pub fn read() -> u32 {
        let mut value = 0;
        // SAFETY: the instruction writes four bytes to `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value
    }

    pub fn write(value: u32) {
        // SAFETY: the value is the default mode, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub const MODE_BITS: u64 = !0;
    pub const DEFAULT: u64 = 0;

    #[inline]
    pub fn read() -> u64 {
        let value;
        // SAFETY: the instruction only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value
    }

    pub fn write(value: u64) {
        // SAFETY: the value is the default mode, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("Ignis supports x86-64 and 64-bit Arm");

#[cfg(test)]
mod tests {
    use super::register;
    use crate::{DataType, Fold, Kernel, Op, Operand, Store};

    #[test]
    fn the_callers_flush_to_zero_is_set_aside_and_restored() {
        let flush_to_zero = if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 };
        let (tiny, mut sum) = ([1u32; 100], [0u32; 100]);
        let operands = &[Operand { start: tiny.as_ptr().cast(), partial: false }; 2];
        let fold =
            Fold { into: sum.as_mut_ptr().cast(), operands, count: 100, ranks: 2, store: Store::Result };
        let kernel = Kernel::new(DataType::F32, Op::Sum).unwrap();

        let before = register::read();
        register::write(before | flush_to_zero);
        // SAFETY: all three arrays hold 100 elements.
        unsafe { kernel.run(fold) };
        let after = register::read();
        register::write(before);

        assert_eq!(sum, [2; 100]);
        assert_eq!(after & flush_to_zero, flush_to_zero);
    }
}
