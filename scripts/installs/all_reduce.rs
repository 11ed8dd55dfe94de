//! A user's first Rust program, for two ranks.

fn main() -> ignis::Result<()> {
    let mut comm = ignis::Communicator::from_env()?;
    let mut data = vec![comm.rank() as f32 + 1.0; 1000];
    comm.all_reduce(&mut data, ignis::Op::Sum)?;
    assert_eq!(data, [3.0; 1000]);
    println!("the sum is {}", data[0]);
    // More communicators must not repeat a debug build's warning.
    if comm.rank() == 0 {
        ignis::Communicator::local(2)?;
    }
    comm.close()
}
