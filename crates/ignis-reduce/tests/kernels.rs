//! Every kernel on every instruction set that this processor has, against plain scalar arithmetic.

use bytemuck::Pod;
use half::{bf16, f16};
use ignis_reduce::{DataType, Element, Fold, InstructionSet, Kernel, Op, Operand, Store};

fn kernels(data_type: DataType, op: Op) -> impl Iterator<Item = (InstructionSet, Kernel)> {
    InstructionSet::ALL.iter().filter_map(move |&set| Some((set, Kernel::using(set, data_type, op)?)))
}

/// Folds `(bytes, is partial)` operands into a buffer that starts `offset` bytes in, and checks the bytes around it.
fn run(
    kernel: Kernel,
    inputs: &[(&[u8], bool)],
    count: usize,
    size: usize,
    ranks: usize,
    store: Store,
    offset: usize,
) -> Vec<u8> {
    let operands: Vec<_> =
        inputs.iter().map(|&(bytes, partial)| Operand { start: bytes.as_ptr(), partial }).collect();
    let mut output = vec![0xa5u8; offset + count * size + 64];
    let into = output[offset..].as_mut_ptr();
    // SAFETY: the callers size every buffer for `count` elements.
    unsafe { kernel.run(Fold { into, operands: &operands, count, ranks: ranks as u32, store }) };
    let result: Vec<u8> = output.drain(offset..offset + count * size).collect();
    assert!(output.iter().all(|&byte| byte == 0xa5), "wrote outside the result");
    result
}

fn check<T: Element + Pod>(special: &[T], reference: impl Fn(Op, &[T]) -> T) {
    let mut random = fastrand::Rng::with_seed(T::DATA_TYPE as u64);
    let (size, partial_size) = (size_of::<T>(), T::DATA_TYPE.partial_size());
    for op in Op::ALL.into_iter().filter(|op| op.supports(T::DATA_TYPE)) {
        for (ranks, count) in [(1, 70), (2, 0), (2, 7), (2, 8), (3, 29), (2, 4200), (3, 131), (300, 66)] {
            let mut element = || match random.usize(..4) {
                0 => special[random.usize(..special.len())],
                _ => bytemuck::pod_read_unaligned(&random.u64(..).to_le_bytes()[..size]),
            };
            let inputs: Vec<Vec<T>> = (0..ranks).map(|_| (0..count).map(|_| element()).collect()).collect();
            let column = |index: usize| inputs.iter().map(|input| input[index]).collect::<Vec<T>>();
            let expected: Vec<T> = (0..count).map(|index| reference(op, &column(index))).collect();
            let expected: &[u8] = bytemuck::cast_slice(&expected);
            let whole: Vec<(&[u8], bool)> =
                inputs.iter().map(|input| (bytemuck::cast_slice(input), false)).collect();
            for (set, kernel) in kernels(T::DATA_TYPE, op) {
                let case = format!("{} {op} of {ranks} x {count} on {set}", T::DATA_TYPE);
                for (store, offset) in [
                    (Store::Result, 1),
                    (Store::Result, 8),
                    (Store::StreamedResult, 24),
                    (Store::StreamedResult, 3),
                ] {
                    assert!(
                        run(kernel, &whole, count, size, ranks, store, offset) == expected,
                        "{case}, {store:?}"
                    );
                }
                let mut second = vec![0; count * size + 1];
                let twice = Store::Twice { also: second[1..].as_mut_ptr(), streamed: true };
                let first = run(kernel, &whole, count, size, ranks, twice, 8);
                assert!(first == expected && second[1..] == *expected, "{case}, twice");
                let (early, late) = whole.split_at(ranks.div_ceil(2));
                let partial = run(kernel, early, count, partial_size, ranks, Store::Partial, 5);
                let resumed = [&[(&partial[..], true)], late].concat();
                assert!(
                    run(kernel, &resumed, count, size, ranks, Store::Result, 0) == expected,
                    "{case}, in two steps"
                );
            }
        }
    }
}

macro_rules! integers {
    ($($name:ident: $type:ty),*) => {$(
        #[test]
        fn $name() {
            check::<$type>(&[0, 1, <$type>::MIN, <$type>::MAX], |op, column| {
                let total = column.iter().copied().reduce(|a, b| match op {
                    Op::Product => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::And => a & b,
                    Op::Or => a | b,
                    Op::Xor => a ^ b,
                    _ => a.wrapping_add(b),
                });
                (total.unwrap() as i128 / if op == Op::Avg { column.len() as i128 } else { 1 }) as $type
            });
        }
    )*};
}

integers!(i8_matches: i8, u8_matches: u8, i16_matches: i16, u16_matches: u16);
integers!(i32_matches: i32, u32_matches: u32, i64_matches: i64, u64_matches: u64);

macro_rules! floats {
    ($($name:ident: $type:ty, $wide:ty, $narrow:expr, $nan:literal;)*) => {$(
        #[test]
        fn $name() {
            let special = [0.0, -0.0, 1.0, -1.5, 65504.0, <$wide>::INFINITY, -<$wide>::NAN, 6e-8, 1e-40].map($narrow);
            check::<$type>(&special, |op, column| {
                let total = column.iter().map(|&element| <$wide>::from(element)).reduce(|a, b| match op {
                    _ if a.is_nan() || b.is_nan() => <$wide>::NAN,
                    Op::Product => a * b,
                    Op::Min => std::cmp::min_by(a, b, <$wide>::total_cmp),
                    Op::Max => std::cmp::max_by(a, b, <$wide>::total_cmp),
                    _ => a + b,
                });
                let total = total.unwrap() / if op == Op::Avg { column.len() as $wide } else { 1.0 };
                if total.is_nan() { <$type>::from_bits($nan) } else { $narrow(total) }
            });
        }
    )*};
}

floats! {
    f16_matches: f16, f32, f16::from_f32, 0x7e00;
    bf16_matches: bf16, f32, bf16::from_f32, 0x7fc0;
    f32_matches: f32, f32, f32::from, 0x7fc0_0000;
    f64_matches: f64, f64, f64::from, 0x7ff8_0000_0000_0000;
}

#[test]
fn every_f16_and_every_midpoint_converts_exactly() {
    let all: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|value| !value.is_nan()).collect();
    let widened: Vec<f32> = all.iter().map(|value| value.to_f32()).collect();
    let midpoints = widened.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).chain([65520.0]);
    let hard: Vec<f32> =
        midpoints.flat_map(|middle| [middle.next_down(), middle, middle.next_up()]).collect();
    let rounded: Vec<f16> = hard.iter().map(|&value| f16::from_f32(value)).collect();
    for (set, kernel) in kernels(DataType::F16, Op::Sum) {
        let wide = run(kernel, &[(bytemuck::cast_slice(&all), false)], all.len(), 4, 1, Store::Partial, 0);
        assert!(wide == bytemuck::cast_slice::<f32, u8>(&widened), "widening on {set}");
        let narrow = run(kernel, &[(bytemuck::cast_slice(&hard), true)], hard.len(), 2, 1, Store::Result, 0);
        assert!(narrow == bytemuck::cast_slice::<f16, u8>(&rounded), "rounding on {set}");
    }
}

#[test]
fn bitwise_operators_refuse_floats() {
    assert!(Kernel::new(DataType::F32, Op::Xor).is_none());
}

#[test]
fn scaling_and_streamed_copies_cover_every_element() {
    let input: Vec<i32> = (0..5000).collect();
    let (mut scaled, mut copied) = (vec![0i32; 5000], vec![0i32; 5000]);
    // SAFETY: all three hold 5000 elements.
    unsafe {
        ignis_reduce::scale(
            DataType::I32,
            input.as_ptr().cast(),
            scaled.as_mut_ptr().cast(),
            5000,
            &3i32.to_ne_bytes(),
        );
        ignis_reduce::copy(input.as_ptr().cast(), copied.as_mut_ptr().cast(), 20000, true);
    }
    assert!(scaled.iter().zip(&input).all(|(after, before)| *after == before * 3));
    assert_eq!(copied, input);
}

#[test]
fn names_and_wire_codes_are_those_that_were_released() {
    let types = ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f16", "bf16", "f32", "f64"];
    assert_eq!(DataType::ALL.map(|it| it.to_string()), types);
    assert_eq!(Op::ALL.map(|it| it.to_string()), ["sum", "product", "min", "max", "avg", "and", "or", "xor"]);
    assert_eq!(format!("{:>5}|{:<5}|", DataType::Bf16, Op::Or), " bf16|or   |");
}
